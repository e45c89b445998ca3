current-context: c
contexts:
- {name: c, context: {cluster: k, user: u}}
base: &base
  server: https://cloud:6443
  insecure-skip-tls-verify: no
clusters:
- name: k
  cluster:
    <<: [*base]
    certificate-authority-data: |
      LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0t
users:
- name: !!binary dQ==
  user:
    exec:
      apiVersion: client.authentication.k8s.io/v1
      command: ./get
      args: ['a', "b\n"]
      env: [{name: A, value: ~}]
