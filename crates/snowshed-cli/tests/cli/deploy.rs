//! The Kubernetes example in `deploy/`.

use std::path::Path;
use std::process::Command;

use snowshed_server::Config;
use testkit::Folder;

use crate::binary::{Ran, run, run_on};
use crate::clients::python_tool;

const EXAMPLE: &str = include_str!("../../../../deploy/kubernetes.yml");

/// The tool carries the schemas, so this needs no cluster and no network.
fn validate(manifest: &str) -> Ran {
    let folder = Folder::new();
    let mut command = Command::new(python_tool("kubernetes-validate"));
    run(command.args(["--strict", "-k", "1.34"]).arg(folder.write("example.yml", manifest)))
}

#[test]
fn the_kubernetes_example_keeps_to_its_schema() {
    assert_eq!(validate(EXAMPLE).succeeds().matches("passed").count(), 4);
    let misspelt = validate(&EXAMPLE.replace("readinessProbe", "readynessProbe"));
    assert!(misspelt.code != Some(0) && misspelt.stdout.contains("readynessProbe"), "{misspelt:?}");
}

#[test]
fn the_kubernetes_example_has_a_valid_config_that_fits_its_pods() {
    const AS_JSON: &str = "import json, sys, yaml; \
        json.dump({it['kind']: it for it in yaml.safe_load_all(sys.stdin)}, sys.stdout)";
    let mut python = Command::new(python_tool("python"));
    let example = run_on(python.args(["-c", AS_JSON]), EXAMPLE.as_bytes()).json();
    let (folder, text) = (Folder::new(), &example["ConfigMap"]["data"]["snowshed.toml"]);
    let secret = |name: &str| match name {
        "REDIS_URL" => Some("redis://127.0.0.1".into()),
        "DATABASE_URL" => Some("postgres://app@127.0.0.1/shop".into()),
        _ => (name == "APP_TOKEN").then(|| "token".into()),
    };
    let file = folder.write("snowshed.toml", text.as_str().unwrap());
    let config = Config::read_with(&file, &secret).unwrap();
    config.try_building().unwrap();

    let pod = &example["Deployment"]["spec"]["template"]["spec"];
    let (container, server) = (&pod["containers"][0], &config.server);
    let ports = [0, 1].map(|index| &container["ports"][index]["containerPort"]);
    assert_eq!(ports, [server.resp.port(), server.http.port()]);
    let mounted = Path::new(container["volumeMounts"][0]["mountPath"].as_str().unwrap());
    let dockerfile = include_str!("../../../../deploy/Dockerfile");
    assert!(dockerfile.contains(&format!("{:?}", mounted.join("snowshed.toml"))));
    let probe = |name| container["readinessProbe"][name].as_u64().unwrap();
    assert!(probe("periodSeconds") * probe("failureThreshold") < server.shutdown_delay.as_secs());
}
