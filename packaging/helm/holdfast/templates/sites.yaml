{{- /* The controller keeps each site's roster in a ConfigMap, which the agents read. */ -}}
{{- range $name, $verbs := dict "holdfast-roster-writer" "list, watch, create, update, delete, deletecollection" "holdfast-roster-reader" "list, watch" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: kube-node-lease
  {{- include "holdfast.named" (list $ $name) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [{{ $verbs }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-node-lease
  {{- include "holdfast.named" (list $ $name) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
{{- if eq $name "holdfast-roster-writer" }}
{{ include "holdfast.subjects" $ }}
{{- else }}
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
{{- end }}
{{- end }}
{{- $label := "holdfast.node-restriction.kubernetes.io/site" }}
{{- $agents := "['holdfast/site-key', 'holdfast/site-port', 'holdfast/site-peers']" }}
{{- $controllers := "['holdfast/silence', 'holdfast/early-end']" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "holdfast.named" (list . "holdfast-sites") | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A patch of the status can change labels and annotations too, and network plugins may send one.
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [nodes, nodes/status]
  variables:
    - name: new
      expression: object.metadata.?annotations.orValue({})
    - name: old
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
    - name: oldSite
      expression: "oldObject == null ? '' : oldObject.metadata.?labels[?'{{ $label }}'].orValue('')"
    - name: byAdministrator
      expression: >-
        request.?subResource.orValue('') == '' && !('system:nodes' in request.userInfo.?groups.orValue([]))
  validations:
    - expression: >-
        variables.byAdministrator || object.metadata.?labels[?'{{ $label }}'].orValue('') == variables.oldSite
      reason: Forbidden
      message: {{ $label }} cannot be changed by a node, or through a Node's status
    # An administrator may restore a Node from a backup, and may remove these.
    - expression: >-
        request.userInfo.username == 'system:node:' + object.metadata.?name.orValue('') ||
        {{ $agents }}.all(key, variables.new[?key] == variables.old[?key] ||
        (variables.byAdministrator && (oldObject == null || !(key in variables.new))))
      reason: Forbidden
      message: only a node itself may write its holdfast/site-key, holdfast/site-port and holdfast/site-peers
    - expression: >-
        variables.byAdministrator || {{ $controllers }}.all(key, variables.new[?key] == variables.old[?key])
      reason: Forbidden
      message: holdfast/silence and holdfast/early-end cannot be changed by a node, or through a Node's status
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "holdfast.named" (list . "holdfast-sites") | nindent 2 }}
spec:
  policyName: holdfast-sites
  validationActions: [Deny]
