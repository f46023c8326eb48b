"""The files under cluster/, checked with no cluster and no network."""

import re
import shlex
import tomllib
from pathlib import Path, PurePosixPath

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

import manyarms
from cluster import submit
from manyarms.core.source import parse_overrides
from manyarms.errors import InputError
from tests.support import ROOT

CLUSTER = ROOT / "cluster"
LAUNCHERS = ["local.yaml", "aws.yaml", "gcp.yaml"]
KUBERNETES_VERSION = "1.35"
(RAY_VERSION,) = re.findall(r"^ray==(\S+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)


def fields(**types):
    """The schema of a mapping with only these keys, each of a type given by its name or its schema."""
    properties = {key: {"type": each} if isinstance(each, str) else each for key, each in types.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False}


# The fields that we use, as KubeRay's API reference gives them. No package holds its whole schema.
_GROUP = {"rayStartParams": {"additionalProperties": {"type": "string"}}, "template": fields(spec="object")}
_SIZES = dict.fromkeys(["replicas", "minReplicas", "maxReplicas"], "integer")
_CLUSTER = fields(
    rayVersion={"const": RAY_VERSION},
    authOptions=fields(mode={"enum": ["disabled", "token"]}),
    enableInTreeAutoscaling="boolean",
    autoscalerOptions=fields(version={"enum": ["v1", "v2"]}, idleTimeoutSeconds="integer"),
    headGroupSpec=fields(**_GROUP),
    workerGroupSpecs={"type": "array", "items": fields(groupName="string", **_SIZES, **_GROUP)},
)
RAYSERVICE = fields(
    apiVersion="string",
    kind={"const": "RayService"},
    metadata="object",
    spec=fields(serveConfigV2="string", rayClusterConfig=_CLUSTER),
)
RAYJOB = fields(
    apiVersion="string",
    kind="string",
    metadata="object",
    spec=fields(
        entrypoint="string",
        backoffLimit="integer",
        shutdownAfterJobFinishes="boolean",
        ttlSecondsAfterFinished="integer",
        rayClusterSpec=_CLUSTER,
    ),
)


def text_of(name):
    return (CLUSTER / name).read_text()


def require_installable(sources):
    """The files and folders given must exist, and hold all that building and installing manyarms reads."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    for source in sources:
        assert (ROOT / source).exists(), f"{source} does not exist"
    for path in ("pyproject.toml", "constraints.txt", "cluster", project["project"]["readme"], *wheel):
        assert any(Path(path).is_relative_to(source) for source in sources), f"{path} is not sent"


def check_launcher(text):
    config = prepare_config(yaml.safe_load(text))
    validate_config(config)
    assert config["auth_mode"] == "token"
    mounts = config["file_mounts"]
    require_installable(mounts.values())
    for target, source in mounts.items():
        assert target == f"~/manyarms-source/{source}", f"{source} is out of place"
    for role in ("head", "worker"):
        setup = " ".join(config[f"{role}_setup_commands"])
        assert "bash ~/manyarms-source/cluster/install.sh" in setup, f"a {role} installs nothing"
        # The provider's defaults, which fill any key left out, install Ray's nightly build.
        assert not re.search(r"pip install.*\bray\b", setup), f"a {role} installs another Ray"
    (port,) = re.findall(r"ray start --head --port=(\d+)", config["head_start_ray_commands"][-1])
    assert f"$RAY_HEAD_IP:{port}" in config["worker_start_ray_commands"][-1], "workers call another port"
    return config


def check_rayjob(text, dockerfile):
    claim = yaml.safe_load(text_of("volume.yaml"))
    job = yaml.safe_load(text)  # one document, so that deleting the file deletes no volume
    jsonschema.validate(job, RAYJOB)
    assert (job["apiVersion"], job["kind"]) == ("ray.io/v1", "RayJob")
    spec = job["spec"]["rayClusterSpec"]
    assert spec["authOptions"] == {"mode": "token"}
    assert f"FROM rayproject/ray:{RAY_VERSION}-py311\n" in dockerfile, "the image has another Ray"
    copies = re.findall(r"^COPY --chown=ray (.+) \S+$", dockerfile, re.MULTILINE)
    require_installable(" ".join(copies).split())

    pods = [group["template"]["spec"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]
    assert {container["image"] for pod in pods for container in pod["containers"]} == {"YOUR_IMAGE"}
    (volume,) = pods[0]["volumes"]
    (mount,) = pods[0]["containers"][0]["volumeMounts"]
    assert volume["name"] == mount["name"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]

    source = re.findall(r"^WORKDIR (\S+)$", dockerfile, re.MULTILINE)[0]
    python, script, *words = shlex.split(job["spec"]["entrypoint"])
    assert (python, script) == ("python", f"{source}/cluster/submit.py"), "the image has no such script"
    options = submit.parse(words)
    assert PurePosixPath(options.out).is_relative_to(mount["mountPath"]), "results are not on the volume"
    checked = manyarms.check(ROOT / options.file.relative_to(source), overrides=parse_overrides(options.set))
    assert job["spec"]["backoffLimit"], "it is never retried"
    assert options.resume, "a retry starts afresh"

    # What Ray's autoscaler makes of the cluster that KubeRay builds from this.
    assert spec["enableInTreeAutoscaling"], "autoscaling is off"
    scaling = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "a", "namespace": "b"}, "spec": spec}
    )
    groups = scaling["available_node_types"]
    assert groups.pop(scaling["head_node_type"])["resources"]["CPU"] == 0
    assert [(group["min_workers"], group["resources"].get("GPU")) for group in groups.values()] == [
        (0, None),
        (0, 1),
    ]
    cpus = groups["cpu"]["max_workers"] * groups["cpu"]["resources"]["CPU"]
    assert checked.settings["workers"] * checked.settings["cpus_per_worker"] <= cpus, "too few CPUs"


def broken(name, old, new):
    assert old in text_of(name)
    return text_of(name).replace(old, new)


def test_every_file_is_checked():
    assert {file.name for file in CLUSTER.glob("*.yaml")} == {
        *LAUNCHERS,
        "rayjob.yaml",
        "rayservice.yaml",
        "serve.yaml",
        "volume.yaml",
    }


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_launcher_config_meets_rays_schema_and_installs_manyarms(name):
    assert check_launcher(text_of(name))["provider"]["type"] == Path(name).stem


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_a_cloud_has_cpu_and_gpu_workers_that_start_on_demand(name):
    config = check_launcher(text_of(name))
    groups = config["available_node_types"]
    del groups[config["head_node_type"]]
    assert sorted(group["resources"].get("GPU", 0) for group in groups.values()) == [0, 1]
    assert all(group["min_workers"] == 0 < group["max_workers"] for group in groups.values())
    assert sum(group["max_workers"] for group in groups.values()) <= config["max_workers"]


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("local.yaml", "setup_commands:", "setup_command:", "'setup_command' was unexpected"),
        ("aws.yaml", "max_workers: 8", "max_workers: many", "'many' is not of type 'integer'"),
        ("gcp.yaml", "head_node_type: head", "head_node_type: boss", "head_node_type"),
        ("local.yaml", "models: models", "models: model", "model does not exist"),
        ("local.yaml", "  ~/manyarms-source/platform: platform\n", "", "platform/manyarms is not sent"),
        ("local.yaml", "source/models:", "source/lib:", "models is out of place"),
        ("aws.yaml", "install.sh", "setup.sh", "installs nothing"),
        ("aws.yaml", "--quiet boto3", "boto3 ray==2.9", "another Ray"),
        ("gcp.yaml", "--port=6379", "--port=6380", "another port"),
    ],
)
def test_a_broken_launcher_config_is_caught(name, old, new, complaint):
    text = broken(name, old, new)
    with pytest.raises((AssertionError, ValueError, jsonschema.ValidationError), match=complaint):
        check_launcher(text)


def test_the_rayservice_can_grow_to_as_many_replicas_as_serve_may_ask_for():
    service = yaml.safe_load(text_of("rayservice.yaml"))
    jsonschema.validate(service, RAYSERVICE)
    cluster = {"metadata": {"name": "a", "namespace": "b"}, "spec": service["spec"]["rayClusterConfig"]}
    workers = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]["replicas"]
    (deployment,) = yaml.safe_load(service["spec"]["serveConfigV2"])["applications"][0]["deployments"]
    cpus = deployment["autoscaling_config"]["max_replicas"] * deployment["ray_actor_options"]["num_cpus"]
    assert workers["max_workers"] * workers["resources"]["CPU"] >= cpus


@pytest.mark.parametrize(
    ("name", "key"), [("rayjob.yaml", "rayClusterSpec"), ("rayservice.yaml", "rayClusterConfig")]
)
def test_the_pods_and_the_volume_meet_kubernetes_schema(name, key):
    schemas = pytest.importorskip("kubernetes_validate")
    spec = yaml.safe_load(text_of(name))["spec"][key]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}} | group["template"]
        for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])
    ]
    for manifest in (yaml.safe_load(text_of("volume.yaml")), *pods):
        schemas.validate(manifest, KUBERNETES_VERSION, strict=True)
    pods[0]["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(schemas.ValidationError, match="volumeMount"):
        schemas.validate(pods[0], KUBERNETES_VERSION, strict=True)


def test_the_rayjob_agrees_with_its_image_and_the_entry_script():
    check_rayjob(text_of("rayjob.yaml"), text_of("Dockerfile"))


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("rayjob.yaml", RAY_VERSION, "2.9.0", "rayVersion"),
        ("rayjob.yaml", "cluster/submit.py", "submit.py", "no such script"),
        ("rayjob.yaml", "experiments/fedex.yaml", "experiments/absent.yaml", "absent.yaml"),
        ("rayjob.yaml", "workers=4", "wrokers=4", "Did you mean workers"),
        ("rayjob.yaml", "workers=4", "workers=17", "too few CPUs"),
        ("rayjob.yaml", "--out /data", "--out /tmp", "not on the volume"),
        ("rayjob.yaml", " --resume", "", "starts afresh"),
        ("rayjob.yaml", "Autoscaling: true", "Autoscaling: false", "autoscaling is off"),
        ("rayjob.yaml", "idleTimeoutSeconds", "idleSeconds", "'idleSeconds' was unexpected"),
        ("Dockerfile", RAY_VERSION, "2.9.0", "another Ray"),
        ("Dockerfile", "COPY --chown=ray models models\n", "", "manyarms_models is not sent"),
    ],
)
def test_a_broken_rayjob_is_caught(name, old, new, complaint):
    files = {each: text_of(each) for each in ("rayjob.yaml", "Dockerfile")} | {name: broken(name, old, new)}
    with pytest.raises((AssertionError, InputError, jsonschema.ValidationError), match=complaint):
        check_rayjob(*files.values())
