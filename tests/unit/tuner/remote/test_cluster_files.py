"""The shipped cluster files, validated against the schemas of Ray, EC2 and Kubernetes."""

import json
from importlib.resources import files

import jsonschema
import kubernetes_validate
import pytest
import yaml
from botocore.session import get_session
from botocore.validate import validate_parameters
from support.cli import ROOT

from tuner.execution.cluster import NODE_TYPES_VARIABLE

RAY_CLUSTER, VOLUME_CLAIM, NETWORK_POLICY = yaml.safe_load_all(
    (ROOT / "cluster/kuberay.yaml").read_text()
)
HEAD_GROUP = RAY_CLUSTER["spec"]["headGroupSpec"]
(WORKER_GROUP,) = RAY_CLUSTER["spec"]["workerGroupSpecs"]


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster/aws.yaml"])
def test_launcher_file_matches_ray_schema_and_requires_a_token(name):
    text = (ROOT / name).read_text()
    config = yaml.safe_load(text)
    schema = json.loads((files("ray.autoscaler") / "ray-schema.json").read_text())
    jsonschema.validate(config, schema)
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][0]
    assert "ray stop" not in text


def test_aws_node_configs_match_ec2_schema():
    shape = get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    node_types = yaml.safe_load((ROOT / "cluster/aws.yaml").read_text())["available_node_types"]
    for node_type in node_types.values():
        validate_parameters(node_type["node_config"] | {"MinCount": 1, "MaxCount": 1}, shape)
        assert node_type["node_config"]["InstanceType"] in shape.members["InstanceType"].enum


def test_kuberay_resources_match_kubernetes_schema():
    pods = [
        {"apiVersion": "v1", "kind": "Pod"} | group["template"]
        for group in (HEAD_GROUP, WORKER_GROUP)
    ]
    for resource in [*pods, VOLUME_CLAIM, NETWORK_POLICY]:
        kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), True)


def test_kuberay_node_types_variable_matches_the_worker_group():
    (head,) = HEAD_GROUP["template"]["spec"]["containers"]
    (worker,) = WORKER_GROUP["template"]["spec"]["containers"]
    environment = {variable["name"]: variable["value"] for variable in head["env"]}
    limits = worker["resources"]["limits"]
    expected_resources = {"CPU": int(limits["cpu"]), "GPU": limits["nvidia.com/gpu"]}
    assert yaml.safe_load(environment[NODE_TYPES_VARIABLE]) == [
        {"resources": expected_resources, "max_workers": WORKER_GROUP["maxReplicas"]}
    ]


@pytest.mark.parametrize("name_label", ["kuberay-operator", "kuberay"], ids=["Helm", "Kustomize"])
def test_network_policy_admits_the_kuberay_operator(name_label):
    labels = {
        "app.kubernetes.io/name": name_label,
        "app.kubernetes.io/component": "kuberay-operator",
    }
    (rule,) = NETWORK_POLICY["spec"]["ingress"]
    (operator,) = (peer for peer in rule["from"] if "namespaceSelector" in peer)
    assert operator["podSelector"]["matchLabels"].items() <= labels.items()
