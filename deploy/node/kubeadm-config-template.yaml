# Puts each new Cluster API worker behind leasegate once it has joined.
# Name this template in a MachineDeployment's bootstrap.configRef, or add the command to your own.
# The machine image must hold the binary; or fetch it in preKubeadmCommands.
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: workers-with-leasegate
spec:
  template:
    spec:
      postKubeadmCommands:
        # A failed install undoes itself and leaves a working node, so it does not fail the bootstrap.
        - /usr/local/bin/leasegate install --timeout 3m || logger -s -p daemon.err leasegate install failed
