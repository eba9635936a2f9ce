{{- /* Refuses bad values that the schema cannot detect or explain. This file renders nothing. */ -}}
{{- $problems := list }}
{{- $workers := .Values.workers }}
{{- $zookeeper := .Values.zookeeper }}
{{- $secret := .Values.auth.existingSecret }}
{{- $outside := include "serviced-sched.outsideService" . }}

{{- if not (regexMatch "^[a-z]" (include "serviced-sched.fullname" .)) }}
{{- $problems = append $problems "fullnameOverride: set it, since a Service's name cannot start with a digit as this release's does" }}
{{- end }}
{{- if regexMatch "^/zookeeper(/|$)" .Values.agent.root }}
{{- $problems = append $problems "agent.root: ZooKeeper keeps /zookeeper for itself; choose another" }}
{{- end }}

{{- if $zookeeper.enabled }}
  {{- if $zookeeper.externalServers }}
  {{- $problems = append $problems "zookeeper.externalServers: set zookeeper.enabled=false to use them" }}
  {{- end }}
  {{- if gt (int .Values.agent.sessionTimeoutSeconds) 60 }}
  {{- $problems = append $problems "agent.sessionTimeoutSeconds: the bundled ZooKeeper allows at most 60" }}
  {{- end }}
  {{- $limit := dig "resources" "limits" "memory" "" $zookeeper | toString }}
  {{- if regexMatch "^[0-9.]+[MG]i?$" $limit }}
    {{- $megabytes := mulf (regexFind "^[0-9.]+" $limit) (contains "G" $limit | ternary 1024 1) }}
    {{- if ge (float64 $zookeeper.heapMegabytes) $megabytes }}
    {{- $problems = append $problems "zookeeper.heapMegabytes: keep it below zookeeper.resources.limits.memory" }}
    {{- end }}
  {{- end }}
  {{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-zookeeper" (include "serviced-sched.fullname" .)) }}
  {{- with dig "metadata" "annotations" "serviced-sched/members" "" $installed }}
    {{- if ne (int .) (int $zookeeper.replicas) }}
    {{- $problems = append $problems (printf "zookeeper.replicas: keep it at %s, since resizing in one step can split the ensemble and lose its data" .) }}
    {{- end }}
  {{- end }}
{{- else if not $zookeeper.externalServers }}
{{- $problems = append $problems "zookeeper.externalServers: list the ensemble, since zookeeper.enabled is false" }}
{{- end }}

{{- if and $outside (not .Values.networkPolicy.enabled) (not (has "0.0.0.0/0" $workers.networks)) (not (has "::/0" $workers.networks)) }}
{{- $problems = append $problems "networkPolicy.enabled: without it ZooKeeper's node port is open to all who reach a node; keep it, or accept that with workers.networks={0.0.0.0/0}" }}
{{- end }}
{{- if eq $outside "LoadBalancer" }}
  {{- $ofFamily := false }}
  {{- range $workers.networks }}
  {{- $ofFamily = or $ofFamily (eq (contains ":" .) (eq $.Values.ipFamily "IPv6")) }}
  {{- end }}
  {{- if not $ofFamily }}
  {{- $problems = append $problems (printf "workers.networks: list an %s range, or the load balancer would admit everyone" .Values.ipFamily) }}
  {{- end }}
{{- end }}
{{- if and (not $outside) (or $workers.external.service.nodePort (eq $workers.external.service.type "LoadBalancer")) }}
{{- $problems = append $problems "workers.external.service: there is such a Service only with workers.mode=external, the bundled ZooKeeper, and a type other than None" }}
{{- end }}

{{- if and (eq $workers.mode "hostSocket") (eq (toString $workers.hostSocket.group) "") }}
{{- $problems = append $problems (printf "workers.hostSocket.group: give the number that `stat -c %%g %s` prints on the nodes" $workers.hostSocket.path) }}
{{- end }}
{{- range $workers.dind.extraArgs }}
  {{- if regexMatch "^(-H|--host(=|$))" . }}
  {{- $problems = append $problems "workers.dind.extraArgs: the daemon is root on its node, so it may listen only on the pod's own socket" }}
  {{- end }}
{{- end }}
{{- if eq $workers.mode "external" }}
  {{- range $key := list "labels" "registrySecret" "reserveCpu" "reserveMemory" "extraEnv" "pool" }}
    {{- $value := get $workers $key }}
    {{- if and $value (ne (printf "%s=%v" $key $value) "pool=default") }}
    {{- $problems = append $problems (printf "workers.%s: the chart runs no workers while workers.mode is external; set this on the hosts" $key) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $network := include "serviced-sched.clusterNetwork" . | fromYaml }}
{{- $hasNetwork := and (ne $workers.mode "external") (ne $network.kind "local") }}
{{- $isTuned := or (ne (int $network.port) 4981) (dig "clusterNetwork" "mtu" 0 $workers) }}
{{- if and (eq $workers.mode "external") (or $isTuned (ne $network.kind "wireguard")) }}
{{- $problems = append $problems "workers.clusterNetwork: the chart runs no workers while workers.mode is external; set this on the hosts" }}
{{- else if and $isTuned (not $hasNetwork) }}
{{- $problems = append $problems "workers.clusterNetwork.kind: local has no tunnel, so leave its port and mtu out" }}
{{- end }}
{{- if $hasNetwork }}
  {{- if and (eq $network.kind "vxlan") (eq .Values.ipFamily "IPv6") }}
  {{- $problems = append $problems "workers.clusterNetwork.kind: vxlan needs IPv4; use wireguard" }}
  {{- end }}
  {{- if and (eq $workers.mode "hostSocket") (eq (int $workers.hostSocket.port) (add $network.port 2 | int)) }}
  {{- $problems = append $problems "workers.hostSocket.port: the containers' DNS uses that port (workers.clusterNetwork.port + 2); change either setting" }}
  {{- end }}
  {{- range $workers.extraEnv }}
    {{- $stopsDns := and (eq .name "SERVICED_SCHED_DNS") (has (toString .value | lower) (list "false" "no" "off" "0")) }}
    {{- if or $stopsDns (eq .name "SERVICED_SCHED_DATA_DIR") }}
    {{- $problems = append $problems (printf "workers.extraEnv: the cluster network does not work with this %s; remove it, or set workers.clusterNetwork.kind=local" .name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $published := dig "service" dict $workers.dind }}
{{- if and $published.ports (ne $workers.mode "dind") }}
{{- $problems = append $problems "workers.dind.service.ports: there is such a Service only with workers.mode=dind" }}
{{- else if and (not $published.ports) (or $published.annotations (ne ($published.type | default "ClusterIP") "ClusterIP")) }}
{{- $problems = append $problems "workers.dind.service.ports: list the Service's ports" }}
{{- end }}
{{- if and .Values.networkPolicy.publishedFrom (not (and .Values.networkPolicy.enabled $hasNetwork (eq $workers.mode "dind"))) }}
{{- $problems = append $problems "networkPolicy.publishedFrom: it needs networkPolicy.enabled, and dind workers with the cluster network" }}
{{- end }}

{{- range $part := list "scheduler" "workers" }}
  {{- $taken := list "SERVICED_SCHED_CONFIG" "SERVICED_SCHED_NAME" "SERVICED_SCHED_ADVERTISE" "SERVICED_SCHED_LISTEN" "SERVICED_SCHED_TOKEN" "DOCKER_HOST" "DOCKER_CONFIG" "SERVICED_SCHED_NETWORK" "SERVICED_SCHED_NETWORK_PORT" "SERVICED_SCHED_NETWORK_SIDECAR" }}
  {{- range (get $.Values $part).extraEnv }}
    {{- if has .name $taken }}
    {{- $problems = append $problems (printf "%s.extraEnv: %s is given twice, or is one that the chart sets" $part .name) }}
    {{- end }}
    {{- $taken = append $taken .name }}
  {{- end }}
{{- end }}

{{- if not $secret.name }}
  {{- if or $secret.metricsTokenKey $secret.secretKeyKey $secret.schedulerPasswordKey $secret.workerPasswordKey (ne $secret.tokenKey "token") }}
  {{- $problems = append $problems "auth.existingSecret.name: name the Secret that holds these keys" }}
  {{- end }}
{{- else if eq $secret.name (printf "%s-tokens" (include "serviced-sched.fullname" .)) }}
{{- $problems = append $problems "auth.existingSecret.name: this is the generated Secret's name, and Helm would delete that Secret; copy it to a Secret with another name" }}
{{- else if and $secret.secretKeyKey (has $secret.secretKeyKey (list $secret.tokenKey $secret.metricsTokenKey)) }}
{{- $problems = append $problems "auth.existingSecret.secretKeyKey: every worker gets it, so it must not be a token" }}
{{- else if and .Values.serviceMonitor.enabled (not $secret.metricsTokenKey) }}
{{- $problems = append $problems "auth.existingSecret.metricsTokenKey: the ServiceMonitor needs a metrics token; add one to the Secret, and name its key" }}
{{- else if eq $secret.tokenKey ($secret.metricsTokenKey | default "") }}
{{- $problems = append $problems "auth.existingSecret.metricsTokenKey: it must not be the administrator's token" }}
{{- end }}

{{- $passwords := include "serviced-sched.passwordKeys" . }}
{{- $passwordKeys := compact (list $secret.schedulerPasswordKey $secret.workerPasswordKey) }}
{{- $otherKeys := compact (list $secret.tokenKey $secret.metricsTokenKey $secret.secretKeyKey) }}
{{- if and $passwordKeys (ne (concat $passwordKeys $otherKeys | uniq | len) (add 2 (uniq $otherKeys | len))) }}
{{- $problems = append $problems "auth.existingSecret.workerPasswordKey: name both passwords' keys, and use neither for anything else" }}
{{- end }}
{{- if and $passwords (gt (len .Values.agent.root) 64) }}
{{- $problems = append $problems "agent.root: with zookeeper.authentication it may have up to 64 characters" }}
{{- end }}
{{- $fullname := include "serviced-sched.fullname" . }}
{{- if eq $secret.name (printf "%s-passwords" $fullname) }}
{{- $problems = append $problems "auth.existingSecret.name: this is the generated passwords' Secret; copy the passwords to a Secret with another name" }}
{{- end }}
{{- with dig "data" "agent.yaml" "" (lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-scheduler" $fullname)) }}
  {{- $wasProtected := contains "zookeeper-scheduler-password-file" . }}
  {{- if and $wasProtected (not $passwords) }}
  {{- $problems = append $problems "zookeeper.authentication: the store is protected, and would refuse agents with no passwords; keep it on and, with a Secret of your own, copy the passwords to it and name their keys" }}
  {{- else if and $passwords (not $wasProtected) (not $secret.name) (eq $workers.mode "external") (not (lookup "v1" "Secret" $.Release.Namespace (include "serviced-sched.passwordSecretName" $))) }}
  {{- $problems = append $problems "zookeeper.authentication: this would lock out the outside workers; upgrade with it false, give them their password as the notes then show, and upgrade with it true" }}
  {{- end }}
{{- end }}
{{- if and $zookeeper.tls.clientSecret (not $zookeeper.tls.secret) }}
{{- $problems = append $problems "zookeeper.tls.secret: a client certificate needs TLS, which this turns on" }}
{{- end }}
{{- if ne (empty .Values.tls.workerSecret) (or (empty .Values.tls.secret) (eq $workers.mode "external")) }}
{{- $problems = append $problems "tls.workerSecret: set it if, and only if, tls.secret is set and the chart runs the workers" }}
{{- end }}
{{- if and .Values.tls.secret (has .Values.tls.secret (list .Values.tls.workerSecret $zookeeper.tls.clientSecret)) }}
{{- $problems = append $problems "tls.secret: workers would hold its key, and could impersonate schedulers; give them a certificate of their own" }}
{{- end }}

{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
{{- $problems = append $problems "ingress.host: give the API's host name" }}
{{- end }}
{{- if and .Values.networkPolicy.apiFrom (not .Values.networkPolicy.enabled) }}
{{- $problems = append $problems "networkPolicy.apiFrom: it needs networkPolicy.enabled" }}
{{- end }}

{{- range $name, $_ := .Values.definitions.files }}
  {{- if not (regexMatch "^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$" $name) }}
  {{- $problems = append $problems (printf "definitions.files: %q is not a valid name; use up to 63 letters, digits, dots, - and _" $name) }}
  {{- end }}
{{- end }}
{{- if and .Values.definitions.prune (not .Values.definitions.files) }}
{{- $problems = append $problems "definitions.prune: it affects only the apps in definitions.files; to empty an app, give it `services: []`" }}
{{- end }}

{{- with $problems }}
{{- fail (printf "\n%s" (join "\n" .)) }}
{{- end }}
