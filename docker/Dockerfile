# CUDA's libraries come as wheels, and the driver from the host, so a plain Python image serves.
FROM python:3.14.8-slim-bookworm

# The CPU path compiles the kernels with the system's compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++=4:12.2.0-3 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/dali_mix
COPY docker/requirements.txt docker/
RUN pip install --no-cache-dir --no-deps --requirement docker/requirements.txt

# dali_mix/kernels is a link to ../kernels, so both folders are needed.
COPY pyproject.toml README.md ./
COPY kernels kernels
COPY dali_mix dali_mix
RUN pip install --no-cache-dir --no-deps --no-build-isolation . \
    && pip check \
    && rm -rf build dali_mix dali_mix.egg-info kernels

# A checkout may be private to its owner, and the container may run as any user.
COPY benchmarks benchmarks
RUN chmod -R a+rX benchmarks \
    && useradd --uid 1000 --no-create-home benchmark \
    && install -d -o benchmark reports

# The hardware JPEG decoder needs "video". USER and HOME serve a user with no entry in passwd.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    USER=benchmark \
    HOME=/tmp
USER 1000:1000
ENTRYPOINT ["python", "-m", "benchmarks"]
