# docker build -f docker/Dockerfile --build-arg DEVICE=cpu|gpu .
# The GPU image also runs on a CPU. torch's wheels provide the CUDA libraries, and the host provides the driver.
ARG DEVICE=gpu

FROM python:3.14-slim AS system-cpu
# Pillow needs FriBiDi to shape label text in complex scripts such as Devanagari.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libfribidi0 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /tmp deformserve \
    && install --directory --owner 10001 /bundles

FROM system-cpu AS system-gpu
# Triton compiles a C module for the driver when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# GKE mounts the driver under /usr/local/nvidia, and does not update the linker's cache.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib

FROM system-${DEVICE} AS installed
ARG DEVICE
# An optional torch wheel. The default is the locked version, from PyTorch's CPU index.
ARG CPU_TORCH=
WORKDIR /src
# Mounts only these files, so that a source change does not invalidate the dependency layer.
RUN --mount=source=pyproject.toml,target=/src/pyproject.toml \
    --mount=source=uv.lock,target=/src/uv.lock \
    --mount=source=docker/install.sh,target=/src/docker/install.sh \
    sh docker/install.sh libraries "$DEVICE"
RUN --mount=target=/src sh docker/install.sh project

FROM installed AS exported
RUN --mount=target=/src sh docker/install.sh bundle

FROM installed
COPY --from=exported /opt/deformserve/bundle /opt/deformserve/bundle
# All writes, including Triton's cache, go under HOME. torch needs USER if `--user` has no passwd entry.
ENV PATH=/opt/deformserve/venv/bin:$PATH \
    HOME=/tmp \
    USER=deformserve \
    DEFORMSERVE_DEFAULT_BUNDLE=/opt/deformserve/bundle \
    DEFORMSERVE_HOST=0.0.0.0
# Not a tmpfs, which would keep the bundle snapshots in memory, and whose noexec option blocks Triton's module.
VOLUME /tmp
USER 10001:10001
WORKDIR /bundles
EXPOSE 8000
HEALTHCHECK --start-period=15m --interval=10s --timeout=5s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.getenv('DEFORMSERVE_HTTP_PORT') or 8000)); c.request('GET', '/readyz'); r = c.getresponse(); print(r.read().decode()); exit(r.status != 200)"]
ENTRYPOINT ["deformserve"]
CMD ["serve"]
