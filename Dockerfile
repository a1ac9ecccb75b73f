# docs/deployment.md explains the build arguments: BACKEND, CUDA_VERSION, CMAKE_ARGS and EXTRAS.
ARG BACKEND=cpu
ARG CUDA_VERSION=13.0.1

FROM debian:trixie-slim AS cpu-devel
FROM debian:trixie-slim AS cpu-runtime

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS cuda-devel
ENV BACKEND_ARGS=-DGGML_CUDA=ON
FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS cuda-runtime

FROM ${BACKEND}-devel AS tools
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates cmake g++ ninja-build python3-venv \
    && python3 -m venv /opt/corral

# The compile below depends on this one line, so no other change to the project repeats it.
FROM tools AS pin
COPY pyproject.toml /
RUN grep --only-matching 'llama-cpp-python==[0-9.]*' /pyproject.toml > /llama.txt

FROM tools AS llama
COPY --from=pin /llama.txt /
ARG CMAKE_ARGS=""
COPY scripts/lean.cmake /
# One CPU back end per instruction set, of which llama.cpp loads the best at run time.
RUN CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON -DGGML_RPC=ON \
        -DCMAKE_INSTALL_BINDIR=llama_cpp/lib -DCMAKE_PROJECT_llama.cpp_INCLUDE=/lean.cmake \
        $BACKEND_ARGS $CMAKE_ARGS" \
    /opt/corral/bin/pip wheel --verbose --no-cache-dir --no-deps --no-binary llama-cpp-python \
        --requirement /llama.txt --wheel-dir /wheels

FROM llama AS build
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY server /src/server
ARG EXTRAS=""
RUN /opt/corral/bin/pip install --no-cache-dir --constraint /src/constraints.txt \
    /wheels/*.whl "/src${EXTRAS:+[$EXTRAS]}"

FROM ${BACKEND}-runtime
ARG EXTRAS=""
# --non-unique: Ubuntu has a user 1000 already.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates libgomp1 python3 $(case "$EXTRAS" in *speech*) echo espeak-ng ffmpeg;; esac) \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --non-unique --uid 1000 corral \
    && install --directory --owner corral /data
COPY --from=build /opt/corral /opt/corral
ENV PATH=/opt/corral/bin:$PATH \
    CORRAL_HOST=0.0.0.0 CORRAL_PORT=8080 CORRAL_HOME=/data/corral HF_HOME=/data/huggingface
USER corral
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=10m CMD python -c "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', $CORRAL_PORT); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"
ENTRYPOINT ["corral", "serve"]
