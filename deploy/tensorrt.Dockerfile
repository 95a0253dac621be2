# From the root of a clone: docker build -f deploy/tensorrt.Dockerfile -t specc-tensorrt .
# NVIDIA's image has TensorRT with its headers and bindings, and nvcc.
ARG RELEASE=25.10
FROM nvcr.io/nvidia/tensorrt:${RELEASE}-py3
ENV SPECC_CACHE=/cache/specc HF_HOME=/cache/huggingface
RUN --mount=target=/src,rw \
    pip install --no-cache-dir "/src[compile,serve,tensorrt]" \
    && specc build-plugins \
    && useradd --create-home specc \
    && chown -R specc /cache
USER specc
VOLUME /cache
ENTRYPOINT ["specc"]
