# From the repository's root:  docker build -f docker/Dockerfile -t megafp8 .
# NVIDIA's image brings torch, nvcc, NCCL, cuDNN, apex and flash-attn. Another base needs Python, torch, g++, nvcc and make.
ARG BASE=nvcr.io/nvidia/pytorch:26.06-py3
FROM ${BASE}

# NVIDIA's image sets a longer list. It stays set, so that `make gpu-check` finds the objects compiled here.
ARG ARCHITECTURES="8.0 8.9 9.0+PTX 10.0 12.0"
ARG EXTRAS=test
ENV TORCH_CUDA_ARCH_LIST=${ARCHITECTURES}

WORKDIR /opt/megafp8
COPY . .

# The base's torch is pinned, since apex and flash-attn were built against it and pip would replace a pre-release.
# Nothing else is: the pins that NVIDIA's image names in PIP_CONSTRAINT may rule out what the package needs.
# setup.py goes on without the CUDA kernels if they do not build, which an image must not.
RUN python -c "from importlib.metadata import version; print('torch==' + version('torch'))" > /tmp/torch.txt \
    && env -u PIP_CONSTRAINT python -m pip install --no-cache-dir --verbose --constraint /tmp/torch.txt \
        --editable ".[${EXTRAS}]" \
    && python -c "from megafp8.kernels import _native; assert _native.cuda, 'the CUDA kernels were not built'" \
    && megafp8 doctor --device cpu \
    && rm /tmp/torch.txt
