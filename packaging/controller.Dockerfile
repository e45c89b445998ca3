# From the repository's root: docker build -f packaging/controller.Dockerfile -t holdfast-controller:0.1.0 .
FROM rust:1.95-alpine AS build
RUN apk add --no-cache musl-dev
WORKDIR /holdfast
COPY Cargo.toml Cargo.lock ./
COPY src src
# Cargo wants every target that the manifest names.
COPY tests tests
COPY benches benches
RUN cargo build --release --locked --bin holdfast-controller

FROM scratch
COPY --from=build /holdfast/target/release/holdfast-controller /
USER 65532:65532
ENTRYPOINT ["/holdfast-controller"]
