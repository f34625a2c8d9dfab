# One image for workers, Flower and the command line. PyPI's torch brings CUDA with it, so it serves both pools.
FROM python:3.11-slim-bookworm

RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir --constraint /source/constraints.txt '/source[s3]'

# Your own id, so that what is written to a mounted folder is yours. It may be one that the image has, such as 0.
ARG UID=1000
RUN useradd --uid "$UID" --non-unique --no-log-init --create-home sentmill \
    && install -d -o sentmill /var/lib/sentmill /var/lib/sentmill/store /var/lib/sentmill/cache /var/lib/sentmill/cache/nltk /data
USER sentmill
# HOME is explicit, because a lookup by a duplicate id finds the other user's.
ENV HOME=/home/sentmill \
    SENTMILL_HOME=/var/lib/sentmill \
    HF_HOME=/var/lib/sentmill/cache/huggingface \
    NLTK_DATA=/var/lib/sentmill/cache/nltk
WORKDIR /data
ENTRYPOINT ["sentmill"]
CMD ["--help"]
