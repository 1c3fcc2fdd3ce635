# From the repository's root: docker build -f deploy/Dockerfile -t snowshed .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package snowshed-cli

FROM debian:bookworm-slim
# TLS needs the authorities, and cutovers need the time zones.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates tzdata \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/snowshed /usr/local/bin/
USER 65534:65534
EXPOSE 6380 8380
ENTRYPOINT ["snowshed"]
CMD ["serve", "--config", "/etc/snowshed/snowshed.toml"]
