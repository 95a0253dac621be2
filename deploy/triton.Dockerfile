# From the root of a clone: docker build -f deploy/triton.Dockerfile -t specc-triton .
# It serves the repository that `specc triton` wrote, mounted at /models. For a bundle on a GPU,
# add --build-arg "EXTRAS=[torch]".
ARG RELEASE=25.10
FROM nvcr.io/nvidia/tritonserver:${RELEASE}-py3
ARG EXTRAS=""
# Triton's Python backend needs NumPy 1.
RUN --mount=target=/src,rw \
    apt-get update \
    && apt-get install -y --no-install-recommends g++ make \
    && pip install --no-cache-dir "/src${EXTRAS}" "numpy<2" \
    && rm -rf /var/lib/apt/lists/*
CMD ["tritonserver", "--model-repository", "/models"]
