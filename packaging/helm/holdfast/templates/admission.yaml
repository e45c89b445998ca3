{{- $duration := "node.openyurt.io/autonomy-duration" }}
{{- $deprecated := "['node.beta.openyurt.io/autonomy', 'apps.openyurt.io/binding']" }}
{{- /* Go's grammar, as in src/policy/mod.rs. CEL's duration() parses it too, but its error cannot be caught. */}}
{{- $grammar := "r'^[-+]?(0|(([0-9]+[.]?[0-9]*|[.][0-9]+)(ns|[u\\x{b5}\\x{3bc}]s|ms|s|m|h))+)$'" }}

{{- define "holdfast.nodeEdits" -}}
matchConstraints:
  resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      operations: [CREATE, UPDATE]
      resources: [nodes]
matchConditions:
  # Nothing here may keep a node from registering or reporting.
  - name: not-a-kubelet
    expression: "!('system:nodes' in request.userInfo.?groups.orValue([]))"
variables:
  - name: new
    expression: object.metadata.?annotations.orValue({})
  - name: old
    expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-autonomy
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  {{- include "holdfast.nodeEdits" . | nindent 2 }}
    - name: duration
      expression: variables.new[?'{{ $duration }}'].orValue('')
    - name: written
      expression: >-
        !(variables.duration in ['', 'off']) && variables.duration != variables.old[?'{{ $duration }}'].orValue('')
    {{- range $side, $node := dict "new" "object" "old" "oldObject" }}
    - name: {{ $side }}Requests
      expression: >-
        {{ $node }}.metadata.?labels[?'openyurt.io/is-edge-worker'].orValue('') != 'false' &&
        ({{ $deprecated }}.exists(key, variables.{{ $side }}[?key].orValue('') == 'true') ||
        variables.{{ $side }}[?'{{ $duration }}'].orValue('').matches({{ $grammar }}))
    {{- end }}
    - name: hadPolicy
      expression: variables.old[?'holdfast/policy-duration'].orValue('off') != 'off'
    - name: cacheFailed
      expression: >-
        oldObject != null && oldObject.?status.?conditions.orValue([]).exists(condition,
        condition.type == 'Autonomy' && condition.?reason.orValue('') == 'cache failed')
  validations:
    - expression: >-
        !variables.written || variables.duration.matches({{ $grammar }})
      message: {{ $duration }} is not a duration; write it like 30s, 90m or 1h30m, a day as 24h, for ever as 0, and none as off
    - expression: "!variables.written || !variables.duration.startsWith('-')"
      message: {{ $duration }} is negative; write for ever as 0, and none as off
    # Overflow is an error, and the refusal then quotes the expression: hence the advice inside it.
    - expression: >-
        !variables.written || type(duration(variables.duration)) == type(duration('0'))
        // the longest duration is 2562047h; write for ever as 0
      message: {{ $duration }} is too long
    - expression: "!variables.cacheFailed || !variables.newRequests || variables.oldRequests || variables.hadPolicy"
      reason: Forbidden
      message: >-
        autonomy cannot be requested while the node's Autonomy condition says "cache failed";
        run `holdfast check` on the node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-deprecations
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  {{- include "holdfast.nodeEdits" . | nindent 2 }}
  validations:
    {{- range $key := list "node.beta.openyurt.io/autonomy" "apps.openyurt.io/binding" }}
    - expression: >-
        !('{{ $key }}' in variables.new) || variables.new[?'{{ $key }}'] == variables.old[?'{{ $key }}']
      message: {{ $key }} is deprecated; set {{ $duration }} instead, to 0 for ever
    {{- end }}
    - expression: >-
        !('{{ $duration }}' in object.metadata.?labels.orValue({})) ||
        (oldObject != null && '{{ $duration }}' in oldObject.metadata.?labels.orValue({}))
      message: as a label {{ $duration }} does nothing; use kubectl annotate
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "holdfast.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, DELETE]
        resources: [pods]
  matchConditions:
    - name: the-controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:holdfast-controller'
  validations:
    - expression: >-
        request.operation != 'DELETE' || oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')
      reason: Forbidden
      message: holdfast-controller may delete only the pods of DaemonSets
    # What a mutating webhook adds, such as a sidecar with its volumes, must pass too.
    - expression: >-
        request.operation != 'CREATE' || (
        object.spec.?automountServiceAccountToken.orValue(true) == false && !object.spec.?hostPID.orValue(false) &&
        object.spec.?volumes.orValue([]).all(volume, !has(volume.hostPath)) &&
        object.spec.containers.exists(container, container.?command.orValue([]) == ['/holdfast-only-pulls-this-image']))
      reason: Forbidden
      message: holdfast-controller may create only pods that pull images
{{- range $name, $action := dict "holdfast-autonomy" "Deny" "holdfast-deprecations" "Warn" "holdfast-controller" "Deny" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "holdfast.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [{{ $action }}]
{{- end }}
