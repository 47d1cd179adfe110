# The node or a worker. From the repository's root:
#   docker build -f deploy/Dockerfile -t scopenode .
#   docker build -f deploy/Dockerfile -t scopenode:gpu --build-arg TORCH_INDEX=https://pypi.org/simple .
FROM python:3.12-slim-trixie

# For `scopenode backup`.
RUN apt-get update \
    && apt-get install -y --no-install-recommends postgresql-client-17 \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch brings CUDA's libraries, so a GPU needs only the host's driver and NVIDIA Container Toolkit.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" 'torch>=2.11,<3' 'torchvision>=0.26,<1'
RUN --mount=target=/source pip install --no-cache-dir /source

RUN useradd --uid 10001 --create-home scopenode \
    && install -d -o scopenode -m 700 /var/lib/scopenode /var/spool/scopenode
USER 10001
WORKDIR /home/scopenode
# The reference bundles' backbone, so that a container needs no internet.
RUN scopenode models install

ENV SCOPENODE_DATA_DIR=/var/lib/scopenode SCOPENODE_HOST=0.0.0.0 SCOPENODE_HTTP_HOST=0.0.0.0
EXPOSE 11112 8080
CMD ["scopenode", "serve"]
