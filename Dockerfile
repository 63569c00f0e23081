# docker build .                           the embedded engine, on a CPU
# docker build --build-arg DEVICE=gpu .    vLLM
ARG DEVICE=cpu

FROM vllm/vllm-openai:v0.32.0 AS gpu
ENV EXTRAS=vllm,tracing

FROM python:3.12-slim AS cpu
ENV EXTRAS=tracing
# The models' layers are compiled at the first start.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python3 -m pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0

FROM ${DEVICE}
COPY . /src
RUN python3 -m pip install --no-cache-dir "/src[$EXTRAS]" \
 && useradd --create-home --uid 10001 kvmeld && install -d -o kvmeld /cache
USER 10001
ENV HOME=/home/kvmeld XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface KVMELD_HOST=0.0.0.0 KVMELD_LOG_FORMAT=json
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=30m --interval=15s CMD ["python3", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["kvmeld"]
CMD ["serve"]
