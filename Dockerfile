FROM python:3.11-slim

COPY . /src
RUN pip install --no-cache-dir /src && rm -r /src \
    && useradd --create-home kiln && install --directory --owner kiln /data

USER kiln
WORKDIR /data
ENV KILN_DATA=/data
VOLUME /data
EXPOSE 8000

ENTRYPOINT ["kiln"]
CMD ["serve", "--host", "0.0.0.0"]
