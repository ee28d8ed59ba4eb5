# From the checkout's root: docker build -f slurm/container/Dockerfile -t midtrain .
# The image must have Python 3.12 and torch 2.11.
ARG IMAGE=nvcr.io/nvidia/pytorch:26.02-py3
FROM ${IMAGE}
COPY . /opt/midtrain
RUN bash /opt/midtrain/slurm/container/install.sh /opt/midtrain
