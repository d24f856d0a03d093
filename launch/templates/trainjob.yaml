# kubectl apply -f trainjob.yaml, with Kubeflow Trainer 2.
# Set the image (one with Shardwright installed), the secret, the URLs and the overrides.
# The pods share no folder: a restarted job resumes from checkpoint.mirror.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: shardwright
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}  # Trainer then hands torchrun its options through PET_* variables
  template:
    spec:
      failurePolicy:
        maxRestarts: 100
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0  # all pods restart together
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 120  # time to save and upload after SIGTERM
                  containers:
                    - name: node
                      image: YOUR_IMAGE
                      env:
                        - {name: XDG_CACHE_HOME, value: /scratch}  # for downloaded checkpoints
                        # Else torchrun kills the ranks 30 s after SIGTERM.
                        - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "120"}
                      envFrom:  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION
                        - secretRef: {name: YOUR_SECRET}
                      ports:
                        - {name: metrics, containerPort: 9400, protocol: TCP}
                      volumeMounts:
                        - {name: scratch, mountPath: /scratch}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: scratch
                      emptyDir: {}
                    - name: shm  # a container has 64 MiB, and NCCL wants 1 GiB
                      emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: shardwright
spec:
  runtimeRef:
    apiGroup: trainer.kubeflow.org
    kind: TrainingRuntime
    name: shardwright
  trainer:
    numNodes: 4
    numProcPerNode: 4
    resourcesPerNode:
      limits: {nvidia.com/gpu: "4", cpu: "16", memory: 128Gi}
    command: [torchrun, -m, shardwright.launch.train]
    args:
      - run_dir=/scratch/run
      - checkpoint.mirror=s3://YOUR_BUCKET/runs/first
      - cluster.device=cuda
      - data=criteo
      - data.path=s3://YOUR_BUCKET/criteo
      - data.cache_dir=/scratch/cache
      - checkpoint.every_steps=500
      - watch.port=9400
      - watch.host=0.0.0.0
