# From the repository's root:  docker build -f docker/Dockerfile -t muster .
# Any Debian base with Python 3.11, its headers and venv will do. torch brings its own CUDA libraries.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# "cuda" takes torch's usual build, which also runs on a CPU. "cpu" is several GB smaller, and
# needs PyTorch's CPU index in TORCH_INDEX, or a folder of wheels in pip's own settings.
ARG TORCH=cuda
ARG TORCH_INDEX=
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/muster
COPY requirements.lock /source/
RUN case "$TORCH" in \
      cpu) /opt/muster/bin/pip install --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
             "$(grep '^torch==' /source/requirements.lock)+cpu" ;; \
      cuda) ;; \
      *) echo "TORCH must be cpu or cuda" >&2; exit 1 ;; \
    esac
COPY pyproject.toml /source/
RUN /opt/muster/bin/python -c "import tomllib; \
print(*tomllib.load(open('/source/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
      > /source/wanted.txt \
    && /opt/muster/bin/pip install -c /source/requirements.lock -r /source/wanted.txt setuptools wheel
COPY README.md /source/
COPY node /source/node
RUN /opt/muster/bin/pip install --no-deps --no-build-isolation /source

FROM ${BASE}
# training.compile needs a compiler. The home stays empty, as containers that share a new volume
# would all copy its files there at once.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /var/lib/muster --no-create-home muster \
    && install -d -o muster -g muster /var/lib/muster
COPY --from=build /opt/muster /opt/muster
# Compiled kernels go to the volume, since no program may run from a tmpfs that Docker mounts.
ENV PATH=/opt/muster/bin:/usr/local/bin:/usr/bin:/bin \
    HOME=/var/lib/muster \
    MUSTER_CONFIG=/etc/muster/node.toml \
    MUSTER_FOLDER=/var/lib/muster/node \
    CREDENTIALS_DIRECTORY=/run/secrets \
    TORCHINDUCTOR_CACHE_DIR=/var/lib/muster/.cache/inductor \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /var/lib/muster
VOLUME /var/lib/muster
EXPOSE 31400 9956
# `join` writes its config into the volume.
HEALTHCHECK --interval=60s --timeout=20s --start-period=120s \
    CMD muster status || muster status --config miner.toml || muster status --config validator.toml
ENTRYPOINT ["muster"]
CMD ["miner"]
