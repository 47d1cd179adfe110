# Orthanc for the trial, from the packages that the tests use.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends orthanc orthanc-dicomweb \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o orthanc /var/lib/orthanc/storage
USER orthanc
ENV TCP_NODELAY=1
CMD ["/usr/sbin/Orthanc", "/etc/orthanc.json"]
