# Two pods on one card. The server takes the device from the trainer whenever it has work.
# Put in your own images, with the wheel or the .deb installed, and your own programs.
apiVersion: v1
kind: Pod
metadata:
  name: server
  labels: {app.kubernetes.io/name: server}
spec:
  nodeSelector: {nvidia.com/gpu.present: "true"}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  runtimeClassName: nvidia
  containers:
    - name: server
      image: your-server
      command: [carpool, run, --name=server, --priority=high, --, python3, serve.py]
      env:
        - {name: CARPOOL_SOCKET, value: /run/carpool/socket}
        - {name: NVIDIA_VISIBLE_DEVICES, value: "0"}
      volumeMounts: # the folder, since the socket in it is made anew by each daemon pod
        - {name: carpool, mountPath: /run/carpool, readOnly: true}
  volumes:
    - name: carpool
      hostPath: {path: /run/carpool-serving, type: Directory}
---
apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - labelSelector:
            matchLabels: {app.kubernetes.io/name: server}
          topologyKey: kubernetes.io/hostname
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  runtimeClassName: nvidia
  restartPolicy: OnFailure
  containers:
    - name: trainer
      image: your-trainer
      command: [carpool, run, --name=trainer, --priority=low, --, python3, train.py]
      env:
        - {name: CARPOOL_SOCKET, value: /run/carpool/socket}
        - {name: NVIDIA_VISIBLE_DEVICES, value: "0"}
      volumeMounts:
        - {name: carpool, mountPath: /run/carpool, readOnly: true}
  volumes:
    - name: carpool
      hostPath: {path: /run/carpool-batch, type: Directory}
