# From the root of the repository: docker build -f deploy/Dockerfile -t tokenmill .
FROM python:3.13-slim-trixie AS build
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /source
# Such as "[triton,transformers]".
ARG EXTRAS=""
# hadolint ignore=DL3013
RUN python -m venv /opt/tokenmill && /opt/tokenmill/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM python:3.13-slim-trixie
COPY --from=build /opt/tokenmill /opt/tokenmill
RUN useradd --uid 10001 --home-dir /cache --create-home tokenmill
USER 10001
# The rule takes our name for a token.
# hadolint ignore=DL3064
ENV PATH=/opt/tokenmill/bin:$PATH HOME=/cache TOKENMILL_HOST=0.0.0.0
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1:' + os.getenv('TOKENMILL_PORT', '8000')); \
c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tokenmill", "serve"]
