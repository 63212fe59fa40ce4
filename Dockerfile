FROM python:3.11-slim

COPY . /src
# libgomp is for oneDNN. qemu and node verify bundles for other machines.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 qemu-user nodejs \
    && rm -r /var/lib/apt/lists/* \
    && pip install --no-cache-dir '/src[cuda,dnnl,triton]' && rm -r /src \
    && useradd --create-home kiln && install --directory --owner kiln /data /cache

USER kiln
WORKDIR /data
ENV KILN_DATA=/data KILN_CACHE_DIR=/cache
VOLUME /data
EXPOSE 8000

ENTRYPOINT ["kiln"]
# This needs a token: run `token create` on the same volume first.
CMD ["serve", "--host", "0.0.0.0"]
