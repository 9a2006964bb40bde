# Prints the host privileges of a pod template on one line.
.spec
| .containers[0] as $container
| $container.securityContext as $context
| [
    "uid=\(.securityContext.runAsUser)",
    .securityContext.seLinuxOptions.type // empty,
    if .automountServiceAccountToken == false then empty else "token" end,
    if $context.readOnlyRootFilesystem then empty else "writable-root" end,
    if $context.privileged then "privileged"
    elif $context.capabilities.drop != ["ALL"] or $context.allowPrivilegeEscalation != false
    then "unconfined"
    else empty end,
    $context.capabilities.add[]?,
    (("hostPID", "hostIPC", "hostNetwork") as $key | select(.[$key]) | $key),
    ($container.resources[] | keys[] | select(contains("/"))),
    (.volumes[] | select(.hostPath) as $volume
      | $container.volumeMounts[] | select(.name == $volume.name)
      | "\($volume.hostPath.path):\(if .readOnly then "ro" else "rw" end)")
  ]
| join(" ")
