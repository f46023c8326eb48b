# The image for rayjob.yaml and rayservice.yaml. From the root of the checkout:
#   docker build --file cluster/Dockerfile --tag YOUR_IMAGE . && docker push YOUR_IMAGE
# GPU workers use it too, since torch brings its own CUDA libraries.
FROM rayproject/ray:2.61.0-py311

WORKDIR /home/ray/manyarms-source
COPY --chown=ray README.md pyproject.toml constraints.txt ./
COPY --chown=ray cluster cluster
COPY --chown=ray experiments experiments
COPY --chown=ray models models
COPY --chown=ray platform platform
RUN pip install --no-cache-dir --constraint constraints.txt --requirement cluster/requirements.txt '.[postgres,serve]'
WORKDIR /home/ray
