# Trains on two nodes of eight GPUs, with KubeRay 1.6 or later: kubectl apply -f configs/cluster/rayjob.yaml
# Supply an image with treadle[ray], and a ReadWriteMany claim that holds the config, the data and the run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: treadle
spec:
  entrypoint: >-
    treadle ppo --config /shared/config.yaml run.dir=/shared/runs/treadle run.save_minutes=30
    cluster.kind=ray cluster.workers=16 cluster.nodes=3 cluster.wait_minutes=20
  backoffLimit: 3 # each attempt gets a new cluster, and resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # that of the image
    authOptions:
      mode: token
    headGroupSpec: # the controller; it counts in cluster.nodes
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              resources:
                limits: {cpu: "8", memory: 64Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
          volumes:
            - {name: shared, persistentVolumeClaim: {claimName: YOUR_CLAIM}}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  limits: {cpu: "96", memory: 1000Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - {name: shared, mountPath: /shared}
            volumes:
              - {name: shared, persistentVolumeClaim: {claimName: YOUR_CLAIM}}
