# From the repository's root: docker build -f deploy/Dockerfile -t ringbatch .
# See docs/deployment.md.
ARG BASE=python:3.11-slim

# Only this stage has a compiler, for the C modules.
FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY pyproject.toml setup.py README.md /src/
COPY ringbatch /src/ringbatch
RUN python3 -m pip wheel --no-deps --wheel-dir /wheel /src

FROM ${BASE}
ARG EXTRAS=cuda,metrics,record,sensors
COPY --from=build /wheel /wheel
RUN python3 -m pip install --no-cache-dir "$(echo /wheel/*.whl)[${EXTRAS}]" && rm -r /wheel

# A volume that is mounted here starts with this owner and mode.
RUN groupadd --gid 4321 ringbatch && useradd --uid 4321 --gid 4321 --create-home ringbatch \
    && install --directory --owner 4321 --group 4321 --mode 750 /run/ringbatch
ENV RINGBATCH_DIR=/run/ringbatch
USER ringbatch

ENTRYPOINT ["ringbatch"]
CMD ["doctor"]
