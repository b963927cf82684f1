"""What the chart renders. `make test-k8s` runs it on a cluster."""

import base64
import hashlib
import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import typer
import yaml

from orch.cli.commands.service import up
from orch.launch.agent import copy_agent

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm"
HELM = shutil.which("helm") or shutil.which("helm", path=ROOT / ".tools/helm/bin")
DOMAIN = "tools.svc.cluster.local"
S3 = {"store": {"url": "s3://traces/orch", "region": "eu-west-1"}}
POLICY_API = "admissionregistration.k8s.io/v1"
EVERYTHING = {
    "inject": {"enabled": True},
    "ingress": {"enabled": True, "host": "orch.example.com"},
    "tls": {"existingSecret": "api-cert"},
    "tokens": {"scopedSecret": "teams"},
    "monitoring": {"serviceMonitor": {"enabled": True}},
    "ipv6": True,
}


def helm(*args, values=None, chart=CHART):
    assert HELM, "helm was not found: run `make helm`, or put it on PATH"
    command = [HELM, *args, chart, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render_all(values=None, release="orch", chart=CHART, api=POLICY_API):
    flags = ("--namespace", "tools", "--api-versions", f"{api}/MutatingAdmissionPolicy")
    result = helm("template", release, *flags, values=values, chart=chart)
    assert result.returncode == 0, result.stderr
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def render(values=None, **options):
    """Each object by "KIND/NAME"."""
    objects = render_all(values, **options)
    return {f"{found['kind']}/{found['metadata']['name']}": found for found in objects}


def pods(objects):
    """Each pod's spec, by the name of its one container."""
    specs = (
        found["spec"] if found["kind"] == "Pod" else found["spec"]["template"]["spec"]
        for found in objects.values()
        if found["kind"] in ("Pod", "Deployment", "DaemonSet")
    )
    return {container(spec)["name"]: spec for spec in specs}


def container(pod):
    (only,) = pod["containers"]
    return only


def env(pod):
    """A value from a Secret reads as (SECRET, KEY)."""
    return {
        variable["name"]: variable.get("value")
        or tuple(variable["valueFrom"].get("secretKeyRef", {}).values())
        for variable in container(pod)["env"]
    }


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.mark.parametrize("values", [{}, S3], ids=["default", "S3"])
def test_lint(values):
    result = helm("lint", "--strict", values=values)
    assert result.returncode == 0, result.stdout


def test_the_worker_has_two_capabilities_and_no_other_privilege(default):
    worker = pods(default)["worker"]
    context = container(worker)["securityContext"]
    assert context["capabilities"] == {"drop": ["ALL"], "add": ["SYS_PTRACE", "DAC_OVERRIDE"]}
    assert not context["privileged"]
    assert [key for key in worker if key.startswith("host")] == ["hostPID"]
    assert [v["hostPath"]["path"] for v in worker["volumes"] if "hostPath" in v] == [
        "/var/log/pods",
        "/var/lib/orch/tools/orch/spool",
    ]
    assert not any("Role" in key for key in default)


def test_recordings_outlive_a_workers_pod_unless_that_is_turned_off(default):
    def spools(objects):
        worker = pods(objects)["worker"]
        on_node = {volume["name"] for volume in worker["volumes"] if "hostPath" in volume}
        mounts = container(worker)["volumeMounts"]
        return [m["mountPath"] for m in mounts if m["name"] in on_node and not m.get("readOnly")]

    assert spools(default) == [env(pods(default)["worker"])["ORCH_STATE_DIR"] + "/spool"]
    assert spools(render({"worker": {"spool": {"emptyDir": True}}})) == []


def test_only_the_bundled_minio_is_marked_as_giving_no_links(default):
    assert env(pods(default)["controller"])["ORCH_PRIVATE_STORE"] == "true"
    assert "ORCH_PRIVATE_STORE" not in env(pods(render(S3))["controller"])


def test_every_pod_is_confined_and_limited(default):
    assert pods(default).keys() == {"controller", "worker", "minio", "doctor"}
    for name, pod in pods(default).items():
        context = container(pod)["securityContext"]
        assert context["readOnlyRootFilesystem"]
        assert not context["allowPrivilegeEscalation"]
        assert not pod["automountServiceAccountToken"]
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert pod["securityContext"].get("runAsNonRoot", False) == (name != "worker")
        assert container(pod)["resources"]["limits"].keys() == {"cpu", "memory"}
        assert "readinessProbe" in container(pod) or name == "doctor"


def test_workers_read_gpus_without_reserving_one(default):
    worker = pods(default)["worker"]
    assert [toleration["key"] for toleration in worker["tolerations"]] == ["nvidia.com/gpu"]
    assert env(worker)["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert env(worker)["NVIDIA_DRIVER_CAPABILITIES"] == "utility"
    assert "nvidia" not in json.dumps(container(worker)["resources"])


def test_tokens_are_random_and_workers_get_only_rays(default):
    tokens = [*default["Secret/orch-tokens"]["data"].values()]
    tokens += render()["Secret/orch-tokens"]["data"].values()
    assert len(set(tokens)) == 4
    assert all(len(base64.b64decode(token)) >= 32 for token in tokens)
    assert env(pods(default)["controller"])["ORCH_TOKEN"] == ("orch-tokens", "token")
    assert env(pods(default)["worker"])["ORCH_RAY_TOKEN"] == ("orch-tokens", "ray-token")
    assert "ORCH_TOKEN" not in env(pods(default)["worker"])


def test_the_bundled_store_keeps_its_volume_and_calls_nobody(default):
    annotations = default["PersistentVolumeClaim/orch-minio"]["metadata"]["annotations"]
    assert annotations == {"helm.sh/resource-policy": "keep"}
    assert env(pods(default)["minio"])["MINIO_UPDATE"] == "off"
    for name in ("controller", "worker"):
        assert env(pods(default)[name])["AWS_ENDPOINT_URL"] == f"http://orch-minio.{DOMAIN}:9000"
        assert env(pods(default)[name])["AWS_EC2_METADATA_DISABLED"] == "true"


def test_existing_secrets_replace_the_charts():
    store = {"url": "s3://traces", "endpoint": "https://s3.example", "existingSecret": "keys"}
    objects = render({"store": store, "tokens": {"existingSecret": "mine"}})
    assert not [key for key in objects if "minio" in key or key.startswith("Secret/")]
    for name in ("controller", "worker"):
        variables = env(pods(objects)[name])
        assert variables["AWS_SECRET_ACCESS_KEY"] == ("keys", "AWS_SECRET_ACCESS_KEY")
        assert variables["AWS_ENDPOINT_URL"] == "https://s3.example"
        assert variables["ORCH_RAY_TOKEN"] == ("mine", "ray-token")


def test_a_service_account_can_give_the_credentials():
    role = {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/orch"}
    objects = render(S3 | {"serviceAccount": {"annotations": role}})
    assert objects["ServiceAccount/orch-store"]["metadata"]["annotations"] == role
    assert env(pods(objects)["controller"])["ORCH_STORE"] == "s3://traces/orch"
    for name in ("controller", "worker"):
        assert pods(objects)[name]["serviceAccountName"] == "orch-store"
        assert [key for key in env(pods(objects)[name]) if "AWS" in key] == ["AWS_DEFAULT_REGION"]


def test_only_the_api_is_open_to_other_pods():
    peers = [{"namespaceSelector": {"matchLabels": {"team": "ml"}}}]
    objects = render({"networkPolicy": {"apiFrom": peers}})
    internal = objects["NetworkPolicy/orch-internal"]["spec"]
    assert internal["ingress"] == [{"from": [{"podSelector": internal["podSelector"]}]}]
    assert objects["NetworkPolicy/orch-api"]["spec"]["ingress"] == [
        {"from": peers, "ports": [{"port": 8790, "protocol": "TCP"}]}
    ]


def test_workers_find_the_controller_with_or_without_dns(default):
    assert f"--join=orch-controller.{DOMAIN}:6380" in container(pods(default)["worker"])["args"]
    worker = pods(render({"clusterDns": False}, release="my-team"))["worker"]
    assert worker["enableServiceLinks"]
    assert "--join=$(MY_TEAM_ORCH_CONTROLLER_SERVICE_HOST):6380" in container(worker)["args"]


def test_optional_values_reach_the_worker():
    values = {
        "namespaces": ["vision", "2024"],
        "worker": {"runtimeClassName": "nvidia", "spool": {"hostPath": "/scratch/orch"}},
        "extraEnv": [{"name": "AWS_CA_BUNDLE", "value": "/ca/a: b.pem"}],
        "extraVolumes": [{"name": "ca", "configMap": {"name": "ca"}}],
        "extraVolumeMounts": [{"name": "ca", "mountPath": "/ca"}],
    }
    worker = pods(render(values))["worker"]
    assert env(worker)["ORCH_NAMESPACES"] == "vision,2024"
    assert env(worker)["AWS_CA_BUNDLE"] == "/ca/a: b.pem"
    assert worker["runtimeClassName"] == "nvidia"
    volumes = {volume["name"]: volume for volume in worker["volumes"]}
    assert volumes["spool"]["hostPath"]["path"] == "/scratch/orch/spool"
    assert volumes.keys() == {mount["name"] for mount in container(worker)["volumeMounts"]}


def test_the_longest_release_name_gives_valid_names():
    assert max(len(key.partition("/")[2]) for key in render(release="r" * 53)) == 63


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"namespaces": []}, "namespaces"),
        ({"namespaces": ["a,b"]}, "namespaces"),
        ({"namespace": "vision"}, "namespace"),
        ({"worker": {"privileged": "yes"}}, "privileged"),
        ({"worker": {"driverHostPath": "nvidia"}}, "driverHostPath"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"inject": {"enabled": True}}, "MutatingAdmissionPolicy"),
        ({"inject": {"libFolders": ["/it's"]}}, "libFolders"),
        ({"inject": {"pythonVersions": [3.1]}}, "pythonVersions"),
        ({"podLabels": {"cost": 1}}, "podLabels"),
        ({"store": {"url": "/a/folder"}}, "url"),
        ({"store": {"endpoint": "https://s3.example"}}, "store.url"),
    ],
)
def test_bad_values_are_refused_by_name(values, named):
    result = helm("template", "orch", values=values)
    assert result.returncode != 0
    assert named in result.stderr


def test_the_pods_flags_are_the_clis(default):
    allowing = {"--any-process", "--allow-inject"}
    assert not allowing & set(container(pods(default)["controller"])["args"])
    rendered = pods(render({"controller": {"anyProcess": True, "allowInject": True}}))
    assert allowing <= set(container(rendered["controller"])["args"])
    app = typer.Typer()
    app.command()(up)
    known = {flag for option in typer.main.get_command(app).params for flag in option.opts}
    for name in ("controller", "worker"):
        command, *flags = container(rendered[name])["args"]
        assert command == "up"
        assert {flag.partition("=")[0] for flag in flags} <= known


def test_the_chart_and_the_example_name_this_release():
    release = version("orch-profiler")
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == release
    job = (ROOT / "examples/kubernetes/job.yaml").read_text()
    assert re.findall(r"image: orch:(.*)", job) == [release]


WATCHING = {
    "watch": {"all": True, "webhookSecret": "slack", "captureBudget": "0.5%", "coolDown": "1h"},
    "retain": "30d",
    "monitoring": {
        "serviceMonitor": {"enabled": True, "labels": {"release": "kube-prometheus"}},
        "rules": {"enabled": True},
        "dashboard": {"enabled": True},
    },
}


def test_nothing_is_watched_deleted_or_monitored_by_default(default):
    args = container(pods(default)["controller"])["args"]

    assert not [arg for arg in args if arg.startswith(("--watch", "--retain"))]
    assert not [name for name in default if re.match("ServiceMonitor|Prometheus|ConfigMap", name)]


def test_watching_takes_the_webhook_from_a_secret():
    controller = pods(render(WATCHING))["controller"]

    flags = {"--watch", "--capture-budget=0.5%", "--cool-down=1h", "--retain=30d"}
    assert flags <= set(container(controller)["args"])
    assert env(controller)["ORCH_WEBHOOK"] == ("slack", "url")


def test_the_monitor_the_rules_and_the_dashboard():
    objects = render(WATCHING)
    monitor, service = objects["ServiceMonitor/orch-controller"], objects["Service/orch-controller"]

    [endpoint] = monitor["spec"]["endpoints"]
    assert endpoint["honorLabels"]
    assert endpoint["authorization"]["credentials"] == {"name": "orch-tokens", "key": "token"}
    assert monitor["metadata"]["labels"]["release"] == "kube-prometheus"
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    rules = yaml.safe_load((CHART / "files/rules.yaml").read_text())
    assert objects["PrometheusRule/orch-rules"]["spec"] == rules
    assert json.loads(objects["ConfigMap/orch-dashboard"]["data"]["orch.json"])["panels"]


def templates(objects):
    """The pod templates of the controller, the workers and MinIO."""
    names = ("Deployment/orch-controller", "DaemonSet/orch-worker", "Deployment/orch-minio")
    return [objects[name]["spec"]["template"] for name in names]


def mounted(pod, path):
    """The volume that is mounted, whole, at a path."""
    [mount] = [mount for mount in container(pod)["volumeMounts"] if mount["mountPath"] == path]
    assert "subPath" not in mount
    [volume] = [volume for volume in pod["volumes"] if volume["name"] == mount["name"]]
    return volume


def test_on_gke_the_worker_is_privileged_and_has_the_nodes_driver():
    values = yaml.safe_load((ROOT / "examples/kubernetes/gke-values.yaml").read_text())
    worker = pods(render(values))["worker"]

    context = container(worker)["securityContext"]
    assert context["privileged"]
    # The API server refuses a privileged container that sets it to false.
    assert "allowPrivilegeEscalation" not in context
    driver = mounted(worker, env(worker)["LD_LIBRARY_PATH"].removesuffix("/lib64"))
    assert driver["hostPath"]["path"] == "/home/kubernetes/bin/nvidia"
    assert worker["tolerations"] == [{"operator": "Exists"}]


def test_pods_take_a_priority_and_labels_but_keep_those_that_select_them():
    values = {
        "priorityClassName": "tools",
        "worker": {"priorityClassName": "nodes"},
        "podLabels": {"team": "ml", "app.kubernetes.io/name": "other"},
    }
    objects = render(values)

    priorities = [template["spec"]["priorityClassName"] for template in templates(objects)]
    assert priorities == ["tools", "nodes", "tools"]
    for pod in [*templates(objects), objects["Pod/orch-doctor"]]:
        labels = pod["metadata"]["labels"]
        assert (labels["team"], labels["app.kubernetes.io/name"]) == ("ml", "orch")


def test_the_ingress_leads_to_the_api_alone(default):
    ingress = {"enabled": True, "host": "orch.example.com", "className": "a", "tlsSecret": "cert"}
    spec = render({"ingress": ingress})["Ingress/orch-controller"]["spec"]

    assert spec["ingressClassName"] == "a"
    assert spec["tls"] == [{"hosts": ["orch.example.com"], "secretName": "cert"}]
    [path] = spec["rules"][0]["http"]["paths"]
    assert path["backend"]["service"] == {"name": "orch-controller", "port": {"name": "api"}}
    assert "Ingress/orch-controller" not in default


def test_ipv6_addresses_are_listened_on_and_bracketed():
    objects = render({"ipv6": True, "clusterDns": False})
    worker = pods(objects)["worker"]

    assert "--host=::" in container(pods(objects)["controller"])["args"]
    assert "--join=[$(ORCH_CONTROLLER_SERVICE_HOST)]:6380" in container(worker)["args"]
    assert env(worker)["AWS_ENDPOINT_URL"] == "http://[$(ORCH_MINIO_SERVICE_HOST)]:9000"
    for name in ("controller", "minio"):
        assert objects[f"Service/orch-{name}"]["spec"]["ipFamilies"] == ["IPv6"]


def test_a_pod_has_the_checksum_of_the_tokens_that_it_reads(default):
    tokens = default["Secret/orch-tokens"]["data"]

    def checksum(*keys):
        text = json.dumps([tokens[key] for key in keys], separators=(",", ":"))
        return {"checksum/tokens": hashlib.sha256(text.encode()).hexdigest()}

    annotations = [template["metadata"]["annotations"] for template in templates(default)]
    assert annotations == [checksum("token", "ray-token"), checksum("ray-token"), {}]


def test_only_the_controller_gets_the_scoped_tokens_and_the_tls_key(default):
    rendered = pods(render(EVERYTHING))
    variables = env(rendered["controller"])

    for variable, secret, key in [
        ("ORCH_TOKENS_FILE", "teams", "tokens.toml"),
        ("ORCH_TLS_CERT", "api-cert", "tls.crt"),
        ("ORCH_TLS_KEY", "api-cert", "tls.key"),
    ]:
        folder, _, name = variables[variable].rpartition("/")
        volume = mounted(rendered["controller"], folder)
        assert (volume["secret"]["secretName"], name) == (secret, key)
        assert secret not in json.dumps(rendered["worker"])
        assert variable not in env(pods(default)["controller"])


def test_with_tls_the_probes_the_monitor_and_the_test_use_https():
    objects = render(EVERYTHING)
    controller, doctor = container(pods(objects)["controller"]), pods(objects)["doctor"]

    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert controller[probe]["httpGet"]["scheme"] == "HTTPS"
    [endpoint] = objects["ServiceMonitor/orch-controller"]["spec"]["endpoints"]
    assert endpoint["scheme"] == "https"
    assert endpoint["tlsConfig"] == {
        "serverName": f"orch-controller.{DOMAIN}",
        "ca": {"secret": {"name": "api-cert", "key": "ca.crt"}},
    }
    assert env(doctor)["ORCH_ADDRESS"] == f"https://orch-controller.{DOMAIN}:8790"
    ca = mounted(doctor, env(doctor)["ORCH_TLS_CA"].removesuffix("/ca.crt"))
    assert ca["secret"]["items"] == [{"key": "ca.crt", "path": "ca.crt"}]


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["no new value", "some new values"])
def test_values_from_an_older_release_are_enough(tmp_path, values):
    """`helm upgrade --reuse-values` puts the old release's defaults in place of the chart's."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    old = yaml.safe_load((chart / "values.yaml").read_text())
    for key in ("tls", "inject", "ingress", "ipv6", "priorityClassName", "podLabels"):
        del old[key]
    for key in ("tolerateAllTaints", "privileged", "driverHostPath"):
        del old["worker"][key]
    del old["tokens"]["scopedSecret"]
    (chart / "values.yaml").write_text(json.dumps(old))
    secrets = {"tokens": {"existingSecret": "a"}, "store": {"existingSecret": "b"}}

    assert render(secrets | values, chart=chart).keys() == render(secrets | values).keys()
    assert render(secrets, chart=chart) == render(secrets)


def injection(values, **options):
    """The policy's spec and the agent's ConfigMaps."""
    values = values | {"inject": {"enabled": True} | values.get("inject", {})}
    objects = render_all(values, **options)
    [policy] = [found for found in objects if found["kind"] == "MutatingAdmissionPolicy"]
    assert policy["apiVersion"] == options.get("api", POLICY_API)
    return policy["spec"], [found for found in objects if found["kind"] == "ConfigMap"]


def variable(policy, name):
    [found] = [found for found in policy["variables"] if found["name"] == name]
    return json.loads(found["expression"])


@pytest.mark.parametrize("api", [POLICY_API, f"{POLICY_API}beta1"])
def test_injection_is_optional_and_cannot_refuse_a_pod(default, api):
    policy, copies = injection({"namespaces": ["vision", "2024"]}, api=api)

    assert not [name for name in default if name.startswith("Mutating")]
    assert policy["failurePolicy"] == "Ignore"
    [mutation] = policy["mutations"]
    assert "optional: true" in mutation["jsonPatch"]["expression"]
    assert f"'{copies[0]['metadata']['name']}'" in mutation["jsonPatch"]["expression"]
    assert [copy["metadata"]["namespace"] for copy in copies] == ["vision", "2024"]
    never, only = policy["matchConstraints"]["namespaceSelector"]["matchExpressions"]
    assert (never["values"], only["values"]) == (["kube-system", "tools"], ["vision", "2024"])


def test_injection_into_every_namespace_needs_a_list_for_the_copies():
    policy, [copy] = injection({"namespaces": ["*"], "inject": {"copyTo": ["vision"]}})

    assert copy["metadata"]["namespace"] == "vision"
    assert len(policy["matchConstraints"]["namespaceSelector"]["matchExpressions"]) == 1
    with pytest.raises(AssertionError, match=r"inject\.copyTo"):
        injection({"namespaces": ["*"]})


def test_the_injected_agent_is_the_one_that_copy_agent_writes(tmp_path):
    policy, [copy] = injection({})
    copy_agent(tmp_path)

    written = {
        str(path.relative_to(tmp_path)): path.read_text()
        for path in tmp_path.rglob("*")
        if path.is_file() and path.name != "py.typed"
    }
    assert {key.replace("..", "/"): text for key, text in copy["data"].items()} == written
    assert variable(policy, "keys") == sorted(copy["data"])
    assert copy["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}


def test_the_agent_is_mounted_where_python_already_looks():
    [archive] = [Path(entry) for entry in sys.path if re.search(r"python3\d+\.zip$", entry)]

    assert "/usr/local/lib/python311.zip" in variable(injection({})[0], "paths")
    policy, _ = injection({"inject": {"libFolders": [f"{archive.parent}/"]}})
    assert str(archive) in variable(policy, "paths")


def test_the_examples_init_container_keeps_a_pods_qos_class():
    _, job = yaml.safe_load_all((ROOT / "examples/kubernetes/job.yaml").read_text())
    [copier] = job["spec"]["template"]["spec"]["initContainers"]

    assert copier["resources"]["requests"] == copier["resources"]["limits"]
    assert copier["resources"]["limits"].keys() == {"cpu", "memory"}
