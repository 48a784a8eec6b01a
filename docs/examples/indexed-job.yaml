# Two pods of two workers each. docs/guide/kubernetes.md explains it.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # gives each pod the name train-INDEX.train
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2 # these two and --nnodes must be equal
  parallelism: 2
  backoffLimit: 0 # a new pod cannot join a running job; --max-restarts restarts workers inside their pods
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 60 # longer than --shutdown-timeout
      containers:
        - name: train
          image: registry.example/train:1 # yours, with idistrun and train on PATH
          command:
            - idistrun
            - --nnodes=2
            - --nproc-per-node=2
            - --master-addr=train-0.train
            - --max-restarts=1
            - --shutdown-timeout=50s
            - --health-port=9099
          args: [train, --dataset=synthetic, --model=mlp, --epochs=1]
          livenessProbe:
            httpGet: {path: /healthz, port: 9099}
            timeoutSeconds: 10
          env:
            - name: IDIST_SECRET # pods share no home folder, and so no key file
              valueFrom:
                secretKeyRef: {name: train, key: secret}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm # NCCL and Python's loaders need more than the default 64 MiB
          emptyDir: {medium: Memory}
