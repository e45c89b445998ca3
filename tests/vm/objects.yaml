# What the node's pods are made of. Each update puts a new value in place of every STAMP.
apiVersion: v1
kind: ConfigMap
metadata: {name: settings, annotations: {stamp: "STAMP"}}
data: {text: "STAMP"}
---
apiVersion: v1
kind: Secret
metadata: {name: password, annotations: {stamp: "STAMP"}}
stringData: {text: "STAMP"}
---
apiVersion: v1
kind: Pod
metadata: {name: web, annotations: {stamp: "STAMP"}}
spec:
  nodeName: edge-1
  containers: [{name: web, image: "localhost/web:1"}]
  volumes:
    - {name: settings, configMap: {name: settings}}
    - {name: password, secret: {secretName: password}}
---
apiVersion: v1
kind: Pod
metadata: {name: added-in-round-ROUND, annotations: {stamp: "STAMP"}}
spec:
  nodeName: edge-1
  containers: [{name: web, image: "localhost/web:1", envFrom: [{secretRef: {name: password}}]}]
