# The node or a worker. From the repository's root:
#   docker build -f deploy/Dockerfile -t scopenode .
#   docker build -f deploy/Dockerfile -t scopenode:gpu --build-arg TORCH_INDEX=https://pypi.org/simple .

# pyjpegls comes only as source for this Python, and the final image has no compiler.
FROM python:3.15-trixie AS compiled
RUN --mount=source=constraints.txt,target=/constraints.txt \
    pip wheel --no-cache-dir --constraint /constraints.txt --no-deps --wheel-dir /wheels pyjpegls

FROM python:3.15-slim-trixie

# PostgreSQL's client is for `scopenode backup`. Debian keeps only a package's newest build, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends postgresql-client-17 tzdata \
    && rm -rf /var/lib/apt/lists/*

# PyPI's build of the pinned torch brings CUDA 13.2. For a GPU, the host needs NVIDIA's driver 580 or later,
# and the NVIDIA Container Toolkit. PyTorch's own index lacks most of the other pinned versions, so the
# second step takes torch's dependencies from PyPI.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=source=constraints.txt,target=/constraints.txt \
    pip install --no-cache-dir --constraint /constraints.txt --no-deps --index-url "$TORCH_INDEX" torch torchvision
RUN --mount=target=/source --mount=from=compiled,source=/wheels,target=/wheels \
    pip install --no-cache-dir --constraint /source/constraints.txt /wheels/*.whl /source

RUN groupadd --gid 10001 scopenode \
    && useradd --uid 10001 --gid 10001 --create-home scopenode \
    && install -d -o scopenode -m 700 /var/lib/scopenode /var/spool/scopenode
USER 10001
WORKDIR /home/scopenode
# The image holds the reference bundles' backbone, so that a container needs no internet.
RUN scopenode models install

ENV SCOPENODE_DATA_DIR=/var/lib/scopenode SCOPENODE_HOST=0.0.0.0 SCOPENODE_HTTP_HOST=0.0.0.0
EXPOSE 11112 8080 2575
CMD ["scopenode", "serve"]
