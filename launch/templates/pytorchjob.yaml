# kubectl apply -f pytorchjob.yaml, with Kubeflow's training operator 1. Trainer 2 has trainjob.yaml.
# Set the image (one with Shardwright installed), the volume claim and the overrides.
# The operator hands torchrun the elastic policy through PET_* variables.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: shardwright
spec:
  nprocPerNode: "4"
  elasticPolicy:
    rdzvBackend: c10d
    minReplicas: 1
    maxReplicas: 4
    maxRestarts: 100
  pytorchReplicaSpecs:
    Worker:
      replicas: 4
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 120  # time to save after SIGTERM
          containers:
            - name: pytorch
              image: YOUR_IMAGE
              command: [torchrun, -m, shardwright.launch.train]
              args:
                - run_dir=/shared/runs/first
                - cluster.device=cuda
                - data=criteo
                - data.path=/shared/criteo
                - data.cache_dir=/shared/cache
                - checkpoint.every_steps=500
                - watch.port=9400
                - watch.host=0.0.0.0
              env:  # else torchrun kills the ranks 30 s after SIGTERM
                - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "120"}
              ports:
                - {name: metrics, containerPort: 9400}
              resources:
                limits: {nvidia.com/gpu: "4", cpu: "16", memory: 128Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: YOUR_READ_WRITE_MANY_CLAIM}
            - name: shm  # a container has 64 MiB, and NCCL wants 1 GiB
              emptyDir: {medium: Memory, sizeLimit: 8Gi}
