# A-Tune's own file format: trade the time to compress and upload an archive against its size.
# The knobs live in knobs_atune.conf.
job: knobs
atune: {server: knobs_atune_server.yml, client: knobs_atune_client.yml}
