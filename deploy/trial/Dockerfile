# Orthanc for the trial, from the packages that the tests use.
FROM debian:bookworm-slim
# Debian keeps only a package's newest build, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends orthanc orthanc-dicomweb \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o orthanc /var/lib/orthanc/storage
# The package chooses this user's ID.
# hadolint ignore=DL3066
USER orthanc
ENV TCP_NODELAY=1
CMD ["/usr/sbin/Orthanc", "/etc/orthanc.json"]
