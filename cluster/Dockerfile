# The image for kuberay.yaml. It has never been built. Run in the project's root directory:
#     docker build -f cluster/Dockerfile -t REGISTRY/uda-tuner . && docker push REGISTRY/uda-tuner
# It contains only the dependencies, because each job uploads the project's source code.
FROM rayproject/ray:2.61.0-py314-gpu
COPY pyproject.toml /tmp/
RUN python -c "import tomllib; print(*tomllib.load(open('/tmp/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >/tmp/requirements.txt \
    && pip install --no-cache-dir ray==2.61.0 -r /tmp/requirements.txt
