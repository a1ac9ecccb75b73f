FROM python:3.13-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential git
# Portable: AVX2 on x86. An empty value tunes llama.cpp to the CPU that builds the image.
ARG CMAKE_ARGS="-DGGML_NATIVE=OFF"
COPY pyproject.toml README.md LICENSE /src/
COPY server /src/server
RUN python -m venv /opt/corral && /opt/corral/bin/pip install --no-cache-dir /src

FROM python:3.13-slim
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 corral \
    && install -d -o corral /data
COPY --from=build /opt/corral /opt/corral
ENV PATH=/opt/corral/bin:$PATH CORRAL_HOST=0.0.0.0 CORRAL_HOME=/data/corral HF_HOME=/data/huggingface
USER corral
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]
ENTRYPOINT ["corral", "serve"]
