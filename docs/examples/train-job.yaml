# A Kubeflow TrainJob of three pods with two workers each. docs/guide/kubernetes.md explains it.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: job
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: registry.example/train:1 # yours, with idistrun and train on PATH
    numNodes: 3
    numProcPerNode: 2
    command: [idistrun]
    args: [train, --dataset=synthetic, --model=mlp, --epochs=1]
    env:
      - name: IDIST_SECRET # pods share no home folder, and so no key file
        valueFrom:
          secretKeyRef: {name: train, key: secret}
  runtimePatches: # before Kubeflow Trainer 2.2, leave this out and put the volume into the runtime
    - manager: idistrun.example/shm
      trainingRuntimeSpec:
        template:
          spec:
            replicatedJobs:
              - name: node
                template:
                  spec:
                    template:
                      spec:
                        containers:
                          - name: node
                            volumeMounts:
                              - {name: shm, mountPath: /dev/shm}
                        volumes:
                          - name: shm # NCCL and Python's loaders need more than the default 64 MiB
                            emptyDir: {medium: Memory}
