{{- if .Values.dns.enabled }}
{{- $metadata := include "holdfast.named" (list . "holdfast-dns") }}
{{- $namespace := quote .Values.dns.namespace -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ $namespace }}
  {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [services, namespaces]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: holdfast-dns
subjects:
  - kind: ServiceAccount
    name: holdfast-dns
    namespace: {{ $namespace }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: {{ $namespace }}
  {{- $metadata | nindent 2 }}
data:
  Corefile: |
    .:53 {
        errors
        health {
            lameduck 5s
        }
        ready
        kubernetes {{ .Values.dns.clusterDomain }} in-addr.arpa ip6.arpa {
            pods insecure
            fallthrough in-addr.arpa ip6.arpa
        }
        prometheus :9153
        forward . {{ .Values.dns.upstream }}
        cache 30
        loop
        reload
        loadbalance
    }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  namespace: {{ $namespace }}
  {{- $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: holdfast-dns
  # A node has no other server, so the new one starts before the old one stops.
  updateStrategy:
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: holdfast-dns
        {{- with .Values.dns.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: holdfast-dns
      enableServiceLinks: false
      dnsPolicy: Default
      priorityClassName: system-node-critical
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.dns.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      # Wherever a pod may run, and however long the node is silent.
      tolerations:
        - operator: Exists
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
        sysctls:
          - name: net.ipv4.ip_unprivileged_port_start
            value: "53"
      containers:
        - name: coredns
          image: {{ quote .Values.dns.image }}
          # No registry answers during an outage.
          imagePullPolicy: IfNotPresent
          args: [-conf, /etc/coredns/Corefile]
          ports:
            - name: dns
              containerPort: 53
              protocol: UDP
            - name: dns-tcp
              containerPort: 53
            - name: metrics
              containerPort: 9153
          livenessProbe:
            httpGet:
              path: /health
              port: 8080
            initialDelaySeconds: 60
            timeoutSeconds: 5
            failureThreshold: 5
          # After a reboot the node has no DNS until this passes.
          readinessProbe:
            httpGet:
              path: /ready
              port: 8181
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 10
          resources:
            {{- toYaml .Values.dns.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              # The stock image's program carries this as a file capability.
              add: [NET_BIND_SERVICE]
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/coredns
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: holdfast-dns
{{- end }}
