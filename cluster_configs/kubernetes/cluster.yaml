# The scheduler, for Dask's Kubernetes operator. Build the image from Dockerfile, and then:
#
#   ../make-certificates.sh ../tls coordinator scheduler eu us
#   for name in scheduler eu us; do
#     kubectl create secret generic distad-tls-$name --from-file=ca.pem=../tls/ca.pem \
#       --from-file=cert.pem=../tls/$name.pem --from-file=key.pem=../tls/$name.key
#   done
#   kubectl apply -f .
apiVersion: v1
kind: ConfigMap
metadata:
  name: distad-dask
data:
  dask.yaml: |
    distributed:
      comm:
        require-encryption: true
        tls:
          ca-file: /tls/ca.pem
          scheduler: {cert: /tls/cert.pem, key: /tls/key.pem}
          worker: {cert: /tls/cert.pem, key: /tls/key.pem}
      scheduler:
        http: {routes: []}
        preload: [distad.tls]
      worker:
        http: {routes: []}
        preload: [distad.tls]
      nanny:
        preload: [distad.tls]
---
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: distad
spec:
  # The operator requires a default group. It stays empty, since every worker belongs to a site.
  worker:
    replicas: 0
    spec:
      containers:
        - name: worker
          image: registry.example.org/distad:0.1.0
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: registry.example.org/distad:0.1.0
          command: [dask, scheduler]
          # To scale a group down, the operator first calls http-dashboard, and fails if it cannot
          # connect. With no routes, that port answers 404 to everything. The operator then deletes
          # the group's own last workers; its HTTP API would have chosen among every site's.
          args: [--protocol, tls, --no-dashboard, --dashboard-address, ":8787"]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            tcpSocket: {port: tcp-comm}
          volumeMounts:
            - {name: config, mountPath: /etc/dask, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: config, configMap: {name: distad-dask}}
        - {name: tls, secret: {secretName: distad-tls-scheduler}}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: distad
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
