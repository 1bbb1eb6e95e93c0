# One image for workers, the scheduler and the command line, so that all have the same compiler.

FROM python:3.11-slim AS build
# Add torch or tensorflow for the sources that need them.
ARG EXTRAS=s3
COPY . /source
RUN python -m venv /opt/graphkiln \
    && /opt/graphkiln/bin/pip install --no-cache-dir --constraint /source/constraints.txt \
        "/source[$EXTRAS]"

FROM python:3.11-slim
# With these, a worker verifies models for other CPUs by emulation.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends qemu-user libc6-arm64-cross \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 kiln && install --directory --owner kiln /state /store /work
COPY --from=build /opt/graphkiln /opt/graphkiln
ENV PATH=/opt/graphkiln/bin:$PATH \
    GRAPHKILN_STORE=/store \
    HF_HUB_DISABLE_TELEMETRY=1 \
    ORT_DISABLE_TELEMETRY=1 \
    XDG_STATE_HOME=/state
USER kiln
WORKDIR /work
CMD ["graphkiln", "worker"]
