# Trains on four pods. It has not been run on a cluster.
#
# It takes an image with shoal and the data, a claim named "runs", and a secret:
#   kubectl create secret generic shoal --from-literal token="$(openssl rand -hex 16)"
apiVersion: v1
kind: Service
metadata:
  name: shoal
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: shoal
---
apiVersion: batch/v1
kind: Job
metadata:
  name: shoal
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # A pod also fails when it starts before the name of pod 0 is known.
  backoffLimit: 20
  template:
    spec:
      subdomain: shoal
      restartPolicy: OnFailure
      containers:
        - name: worker
          image: shoal
          command: [shoal, launch, -n, "1", --nodes, "4", --coordinator, "shoal-0.shoal:7000", --]
          args: [shoal, train, mlp, --data, /data, --out, "/runs/mlp-$(POD)", --shards, "8", --resume]
          env:
            - name: SHOAL_TOKEN
              valueFrom:
                secretKeyRef: {name: shoal, key: token}
            - name: POD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: runs}
