# A Kubernetes cluster whose GPU workers autoscale from zero and back. It needs KubeRay 1.6 or later.
# It has never run on Kubernetes. docs/clusters.md describes how it was validated.
# Build the image from cluster/Dockerfile, put its name in both `image` fields below, then run:
#
#     kubectl apply -f cluster/kuberay.yaml
#     kubectl port-forward service/uda-tuner-head-svc 8265 &
#     export RAY_AUTH_TOKEN=$(kubectl get secret uda-tuner -o jsonpath='{.data.auth_token}' | base64 -d)
#     python tuner/run.py uarn --address http://127.0.0.1:8265
#     kubectl delete raycluster uda-tuner    # Unfetched results remain on the volume.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: uda-tuner
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
  headGroupSpec:
    serviceType: ClusterIP  # It is not reachable from outside Kubernetes.
    rayStartParams:
      num-cpus: "0"  # The head runs only the driver.
    template:
      spec:
        restartPolicy: Never
        securityContext:
          fsGroup: 100  # This lets the image's user write to the volume.
        containers:
          - name: head
            image: REGISTRY/uda-tuner
            env:
              # The maximum size of the cluster. It must match workerGroupSpecs below.
              - name: UDA_TUNER_NODE_TYPES
                value: "[{resources: {CPU: 6, GPU: 1}, max_workers: 8}]"
              - name: XDG_CACHE_HOME
                value: /home/ray/.uda-tuner/cache
            resources:
              requests: {cpu: "2", memory: 12Gi}
              limits: {memory: 12Gi}
            volumeMounts:
              - {name: studies, mountPath: /home/ray/.uda-tuner}
        volumes:
          - name: studies
            persistentVolumeClaim: {claimName: uda-tuner}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: REGISTRY/uda-tuner
              resources:
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
---
# This volume preserves studies and data when the head's pod is deleted.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: uda-tuner
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
# Only the cluster's own pods and KubeRay's operator may connect. `kubectl port-forward` works too.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: uda-tuner
spec:
  podSelector:
    matchLabels: {ray.io/cluster: uda-tuner}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: uda-tuner}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}  # Helm and Kustomize
