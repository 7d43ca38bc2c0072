# Build from the project's root: docker build -f deploy/Dockerfile -t calibrant .
FROM python:3.15-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/calibrant && /opt/calibrant/bin/pip install --no-cache-dir ".[cluster]"

FROM python:3.15-slim-bookworm
COPY --from=build /opt/calibrant /opt/calibrant
RUN useradd --uid 10001 --no-create-home calibrant \
    && install -d -o calibrant /data /var/cache/calibrant

# Kernels compiled for the builder's CPU would be recompiled on any other; hence `generic`.
ENV PATH=/opt/calibrant/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/calibrant \
    NUMBA_CPU_NAME=generic \
    CALIBRANT_HOST=0.0.0.0 \
    CALIBRANT_PORT=8000 \
    CALIBRANT_DATA_DIR=/data
USER 10001
RUN python -c "from calibrant import formats; from calibrant.engine import warmup; formats.warm_up(); warmup.warm_up()"

EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD python -c "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', $CALIBRANT_PORT); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"
ENTRYPOINT ["calibrant"]
CMD ["serve"]
