# A-Tune's own file format: trade compression time against size. The knobs live in knobs_atune.conf.
job: knobs
atune: {server: knobs_atune_server.yml, client: knobs_atune_client.yml}
