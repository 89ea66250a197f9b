# distad is not on PyPI, so the image installs a wheel. From the root of a clone:
#
#   uv build --wheel
#   docker build -f cluster_configs/kubernetes/Dockerfile -t registry.example.org/distad:0.1.0 dist
FROM python:3.15-slim
COPY distad-*.whl /tmp/
RUN pip install --no-cache-dir /tmp/distad-*.whl
