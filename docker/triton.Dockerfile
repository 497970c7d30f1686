# NVIDIA's Triton with Headway's engine, its bundled models, and the command that exports and tunes them.
# For vLLM, build with --build-arg TRITON_TAG=26.10-vllm-python-py3.
ARG TRITON_TAG=26.10-py3
FROM nvcr.io/nvidia/tritonserver:${TRITON_TAG}
# Empty for a machine without a GPU.
ARG GPU=--gpu
ENV PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1

# The install compiles the LLM's native step.
RUN command -v cc || { apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev; }

# The command has an environment of its own, since its pins need not suit Triton's Python.
RUN --mount=type=bind,target=/source,rw \
    python3 /source/docker/install.py engine ${GPU} \
    && python3 -m venv --without-pip /opt/headway \
    && python3 -m pip --python /opt/headway/bin/python install --quiet pip \
    && PIP_CONSTRAINT= /opt/headway/bin/python /source/docker/install.py tools ${GPU} \
    && /opt/headway/bin/python -m compileall -q -j 0 /opt/headway/lib/python3*/site-packages/control_plane \
    && ln -s /opt/headway/bin/headway /usr/local/bin/headway \
    && install -d -o 1000 -g 1000 /data

# The bundled models are laid out in /data/model_repository on the first start.
ENV HOME=/data
WORKDIR /data
USER 1000:1000
EXPOSE 8001 8002
# The first start exports the models.
HEALTHCHECK --interval=10s --start-period=15m \
    CMD ["sh", "-c", "test -f /tmp/ready && curl -fs http://127.0.0.1:8000/v2/health/live"]
ENTRYPOINT ["headway"]
CMD ["replica", "--host=0.0.0.0", "--ready-file=/tmp/ready"]
