{{/* The controller makes it, since `helm --wait` would wait for the pods of offline nodes. */}}
{{- define "holdfast.dnsDaemonSet" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "holdfast.named" (list . "holdfast-dns") | nindent 2 }}
  annotations:
    apps.openyurt.io/update-strategy: AdvancedRollingUpdate
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: holdfast-dns
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      # Not the Service's: in the cloud's EndpointSlices, each of these pods would cost every other node.
      labels:
        app.kubernetes.io/name: holdfast-dns
      annotations:
        holdfast/local-endpoint-for: {{ include "holdfast.dnsService" . | quote }}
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
            items: [{key: Corefile, path: Corefile}]
{{- end }}
