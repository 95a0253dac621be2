# From the root of a clone: docker build -f deploy/cpu.Dockerfile -t specc .
FROM python:3.12-bookworm AS wheel
COPY . /src
RUN pip wheel --no-deps --wheel-dir /wheels /src

FROM python:3.12-slim-bookworm
# The usual build of torch brings gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir --index-url "$TORCH_INDEX" "torch>=2.11,<3" \
    && pip install --no-cache-dir "$(echo /wheels/specc-*.whl)[compile,fleet]" \
    && useradd --create-home --uid 1000 specc \
    && install -d -o specc /cache
USER specc
ENV SPECC_CACHE=/cache/specc HF_HOME=/cache/huggingface
VOLUME /cache
ENTRYPOINT ["specc"]
