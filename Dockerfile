# Targets: `cpu` (the default) and `gpu` run any command; `gateway` has no model libraries.
# The base may be any Debian image that has Python 3.11 or newer, with venv, and for `gpu` its headers.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS base
# A new volume on /cache or /var/lib/tailrace takes its owner from the image.
RUN python3 -m venv /opt/tailrace \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home tailrace \
    && install -d -o tailrace -g tailrace /cache /var/lib/tailrace
ENV PATH=/opt/tailrace/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton
ENTRYPOINT ["tailrace"]

FROM base AS gateway
COPY . /usr/src/tailrace
RUN pip install "/usr/src/tailrace[gateway]"
USER 10001:10001
CMD ["gateway"]

# torch's own packages bring CUDA 13, and the host brings a driver, 580 or newer. Triton's launchers need gcc.
FROM base AS gpu
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH_VERSION=2.13.0
RUN pip install "torch==${TORCH_VERSION}"
# A worker that finds no usable GPU then stops, where it would otherwise take the CPU.
ENV TAILRACE_EXPECT_GPU=1
COPY . /usr/src/tailrace
RUN pip install "/usr/src/tailrace[worker,gateway,tracing]"
USER 10001:10001
CMD ["worker"]

# uv knows where PyTorch keeps its builds without CUDA. TORCH_SOURCE may name a mirror or a folder instead.
FROM base AS cpu
ARG TORCH_VERSION=2.13.0
ARG TORCH_SOURCE="--torch-backend cpu"
RUN pip install uv \
    && uv pip install --python /opt/tailrace --no-cache --compile-bytecode ${TORCH_SOURCE} \
        "torch==${TORCH_VERSION}+cpu" \
    && pip uninstall --yes uv
COPY . /usr/src/tailrace
RUN pip install "/usr/src/tailrace[worker,gateway,tracing]"
USER 10001:10001
CMD ["worker"]
