# One daemon on each node with an NVIDIA card, with a socket for each class of pod. A pod gets the
# limits of the socket whose folder it mounts.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: carpool
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: carpool}
  # Replacing the pod ends the keeper too, and segments lose their names: choose the moment.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: carpool}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      runtimeClassName: nvidia
      hostPID: true # so that 'carpool ps' has pids, and a kernel before 6.5 reports their deaths
      automountServiceAccountToken: false
      containers:
        - name: daemon
          image: carpool:0.1.0 # from packaging/Containerfile
          command:
            - carpool
            - daemon
            - --socket=/run/carpool/serving/socket,max-priority=high,memory=cuda:0=70%
            - --socket=/run/carpool/batch/socket,max-priority=low,memory=cuda:0=30%
          env:
            - {name: CARPOOL_SOCKET, value: /run/carpool/admin/socket}
            # Not a request for nvidia.com/gpu, which would give the card to one pod alone.
            - {name: NVIDIA_VISIBLE_DEVICES, value: "0"}
          # There is no liveness probe: the keeper restarts the daemon, and loses nothing by it.
          readinessProbe:
            exec:
              command: [carpool, ps]
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: admin, mountPath: /run/carpool/admin}
            - {name: serving, mountPath: /run/carpool/serving}
            - {name: batch, mountPath: /run/carpool/batch}
      volumes:
        - name: admin
          emptyDir: {}
        - name: serving
          hostPath: {path: /run/carpool-serving, type: DirectoryOrCreate}
        - name: batch
          hostPath: {path: /run/carpool-batch, type: DirectoryOrCreate}
