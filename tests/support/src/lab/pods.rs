//! A worker with a pod network and a real kube-proxy, on which the chart's coordinator runs.

use serde_json::{Value, json};

use super::host::run_everywhere;
use super::wait::{secs, wait_for, wait_until};
use super::{BUSYBOX, KUBELET_CONF, Lab, Layout, Node, Proxy, REGISTRY, Registry, Release, binary, words};

const SUBNET: &str = "10.88.0.0/24";
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/chart");
/// With no DaemonSet controller, the chart's installers never start, and the kubelet stays direct.
const CONTROLLERS: &str =
    "deployment,replicaset,job,endpoint,endpointslice,resourcequota,root-ca-cert-publisher,serviceaccount";

pub struct PodNode {
    pub node: Node,
    pub lab: Lab,
}

pub struct Pod<'a> {
    pub namespace: String,
    pub name: String,
    on: &'a PodNode,
}

impl PodNode {
    /// Returns once every server sends labelled pods to the coordinator.
    pub fn start(layout: Layout) -> PodNode {
        // The servers' hosts have no kube-proxy.
        let lab = layout.flags(&["--enable-aggregator-routing"]).start();
        let node = lab.node("worker");
        let ipam = json!({"type": "host-local", "subnet": SUBNET, "routes": [{"dst": "0.0.0.0/0"}]});
        let network = json!({"cniVersion": "0.3.1", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]});
        node.write("/etc/cni/net.d/0-pods.conflist", network.to_string());
        node.run(&["mount", "--make-rshared", "/"]);
        let route = format!("[ $(hostname) = worker ] || ip route add {SUBNET} via {}", node.ip);
        run_everywhere(&node.sandbox, &["sh", "-ec", &route]);

        let server = lab.servers()[0].address();
        let kubeconfig = |program: &str| lab.kubeconfig(&format!("system:{program}"), "", server);
        let controllers = format!("--controllers={CONTROLLERS}");
        lab.start_controller_manager(
            &lab.desk,
            &kubeconfig("kube-controller-manager"),
            &[&controllers, "--leader-elect=false"],
        );
        let scheduler = format!(
            "kube-scheduler --kubeconfig={} --secure-port=0 --leader-elect=false",
            kubeconfig("kube-scheduler")
        );
        lab.desk.spawn("scheduler", &words(&scheduler));
        node.start_kubelet(KUBELET_CONF, &[]);
        node.start_kube_proxy("", &format!("--kubeconfig={}", kubeconfig("kube-proxy")));
        Registry::start(&lab).push_binary("good", "cat");
        lab.wait_until_ready("worker");
        lab.api().send("PATCH", "/api/v1/nodes/worker", &json!({"spec": {"taints": null}}));
        let values = format!("image.repository={REGISTRY}/leasegate,image.tag=good");
        lab.desk.sh(&format!("helm --kubeconfig {} install leasegate {CHART} --set {values}", lab.admin_kubeconfig()));
        lab.kubectl(&words("-n kube-system rollout status deployment/leasegate-coordinator --timeout=200s"));

        let this = PodNode { node, lab };
        if !Self::has_injector() {
            return this;
        }
        let mut probe = this.manifest("probe", &[Self::container("main", "true")]);
        probe["metadata"]["labels"]["leasegate/inject"] = "true".into();
        for server in this.lab.servers() {
            wait_until("the injector", secs(60), || {
                let pod = server.api().send("POST", "/api/v1/namespaces/default/pods?dryRun=All", &probe).json();
                pod["spec"]["initContainers"].is_array()
            });
        }
        this
    }

    /// The chart leaves the webhook out where no admission policy could confine it.
    pub fn has_injector() -> bool {
        Release::under_test().minor() >= 30
    }

    /// The YAML that `leasegate inject` makes of it.
    pub fn inject(&self, manifest: &Value) -> String {
        let file = self.lab.file("manifest.json", &manifest.to_string());
        self.lab.desk.run(&[binary(), "inject", &file, "--image", &format!("{REGISTRY}/leasegate:good")])
    }

    /// Its default service account may hold Leases, and do what a scheduler does.
    pub fn namespace(&self, name: &str, labels: Value) {
        let api = self.lab.api();
        assert_eq!(
            api.send("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name, "labels": labels}})).status,
            201
        );
        let leases = json!({"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "create", "update"]});
        let rbac = "/apis/rbac.authorization.k8s.io/v1";
        api.send("POST", &format!("{rbac}/clusterroles"), &json!({"metadata": {"name": "leader"}, "rules": [leases]}));
        for role in ["leader", "system:kube-scheduler", "system:volume-scheduler"] {
            let binding = json!({
                "metadata": {"name": format!("{name}-{role}")},
                "roleRef": {"kind": "ClusterRole", "name": role},
                "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": name}],
            });
            assert_eq!(api.send("POST", &format!("{rbac}/clusterrolebindings"), &binding).status, 201);
        }
        wait_until("its service account", secs(60), || {
            let made = ["serviceaccounts/default", "configmaps/kube-root-ca.crt"];
            made.iter().all(|object| api.get(&format!("/api/v1/namespaces/{name}/{object}")).status == 200)
        });
    }

    /// It runs `script`, and has this machine's programs on its search path.
    pub fn container(name: &str, script: &str) -> Value {
        let mounts =
            ["/usr", "/lib", "/lib64", "/tools", "/lab"].map(|path| json!({"name": &path[1..], "mountPath": path}));
        json!({
            "name": name, "image": BUSYBOX, "imagePullPolicy": "Never", "command": ["sh", "-ec", script],
            "env": [{"name": "PATH", "value": "/bin:/tools:/usr/bin"}], "volumeMounts": mounts,
        })
    }

    /// /lab is [`Lab::dir`].
    pub fn manifest(&self, name: &str, containers: &[Value]) -> Value {
        let kubectl = Release::under_test().program("kubectl");
        let tools = std::path::Path::new(&kubectl).parent().unwrap();
        let paths = [
            ("usr", json!("/usr")),
            ("lib", json!("/lib")),
            ("lib64", json!("/lib64")),
            ("tools", json!(tools)),
            ("lab", json!(self.lab.dir())),
        ];
        let volumes = paths.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}}));
        json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}},
            "spec": {"nodeName": "worker", "containers": containers, "volumes": volumes, "terminationGracePeriodSeconds": 10},
        })
    }

    /// With no injector, `leasegate inject` does for a labelled namespace what the webhook would.
    #[track_caller]
    pub fn create(&self, namespace: &str, manifest: &Value) -> Pod<'_> {
        let path = format!("/api/v1/namespaces/{namespace}");
        if !Self::has_injector() && self.lab.api().get(&path).json()["metadata"]["labels"]["leasegate/inject"] == "true"
        {
            self.lab.kubectl(&["-n", namespace, "create", "-f", &self.lab.file("pod.yaml", &self.inject(manifest))]);
        } else {
            let reply = self.lab.api().send("POST", &format!("{path}/pods"), manifest);
            assert_eq!(reply.status, 201, "{reply:?}");
        }
        self.pod(namespace, manifest["metadata"]["name"].as_str().unwrap())
    }

    pub fn pod(&self, namespace: &str, name: &str) -> Pod<'_> {
        Pod { namespace: namespace.into(), name: name.into(), on: self }
    }
}

impl Pod<'_> {
    fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }

    pub fn read(&self) -> Value {
        self.on.lab.api().get(&self.path()).json()
    }

    pub fn delete(&self) {
        self.on.lab.api().send("DELETE", &self.path(), &Value::Null);
    }

    #[track_caller]
    pub fn wait_for_phase(&self, phase: &str) -> Value {
        wait_for(&format!("{} to be {phase}", self.name), secs(120), || {
            Some(self.read()).filter(|pod| pod["status"]["phase"] == phase)
        })
    }

    /// A pattern for the node's shell, which matches that container's logs.
    pub fn log_files(&self, container: &str) -> String {
        format!("/var/log/pods/{}_{}_*/{container}/*.log", self.namespace, self.name)
    }

    /// Each line begins with its time.
    pub fn log(&self, container: &str) -> String {
        self.on.node.sh(&format!("cat {} 2>/dev/null || true", self.log_files(container)))
    }

    pub fn sidecar(&self) -> Proxy {
        let uid = self.read()["metadata"]["uid"].take();
        let volumes = format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~empty-dir", uid.as_str().unwrap());
        Proxy::at(&self.on.node, &format!("{volumes}/leasegate-state/leasegate"))
    }

    /// The sidecar's first process, as the test sees it.
    pub fn sidecar_pid(&self) -> u32 {
        let uid = self.read()["metadata"]["uid"].take();
        let is_it = |pid: &u32| {
            let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
            let line = read("cmdline");
            line.contains("sidecar\0--port")
                && !line.contains("--serving")
                && read("mountinfo").contains(uid.as_str().unwrap())
        };
        let mut pids =
            std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.find(is_it).expect("the sidecar does not run")
    }
}
