# Sites that run their own workers, over TLS. Every machine has a copy of this file, and beside it
# a tls folder from make-certificates.sh with its own key alone. In that folder, run:
#
#   export DASK_CONFIG=sites-tls.yaml
#   scheduler:    dask scheduler --protocol tls --no-dashboard --dashboard-address 127.0.0.1:0
#   site eu:      dask worker --resources site:eu=1,no-rows=1 --tls-cert tls/eu.pem \
#                   --tls-key tls/eu.key --tls-ca-file tls/ca.pem \
#                   --no-dashboard --dashboard-address 127.0.0.1:0
#   coordinator:  distad detect eu=/data/eu us=/data/us --cluster sites-tls.yaml --out DIR
scheduler-address: tls://scheduler.example.org:8786

distributed:
  comm:
    require-encryption: true
    tls:
      ca-file: tls/ca.pem
      client: {cert: tls/coordinator.pem, key: tls/coordinator.key}
      scheduler: {cert: tls/scheduler.pem, key: tls/scheduler.key}
  # Dask serves logs and errors over plain HTTP even with its dashboard off.
  scheduler:
    http: {routes: []}
    preload: [distad.tls]  # Keeps one broken TLS connection from breaking the others.
  worker:
    http: {routes: []}
    preload: [distad.tls]
  nanny:
    preload: [distad.tls]

distad:
  site-timeout: 60s
