FROM python:3.12.11-slim-bookworm AS base
# The runtime and each build link with g++. Debian keeps only its newest, so that cannot be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
COPY pyproject.toml hatch_build.py README.md LICENSE /source/
COPY docker /source/docker
COPY harness /source/harness
RUN sh /source/docker/install.sh cpu /opt/harness

FROM base
RUN useradd --create-home --uid 1000 harness \
    && install -d -o harness /work /results
COPY --from=build /opt/harness /opt/harness
COPY models /opt/project/models
ENV PATH=/opt/harness/bin:$PATH
USER 1000
WORKDIR /work
ENTRYPOINT ["harness"]
